"""A progress bar in terminals and notebooks, and silence in logs."""

from __future__ import annotations

import math
import sys
import warnings
from typing import Any

from jfuzz._results.result import Finding


def _is_watched() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or bool(sys.stderr and sys.stderr.isatty())


class Progress:
    def __init__(self, wanted: bool | None, total: int | None) -> None:
        self.bar: Any = None
        self.earlier = 0  # The executions of other shapes.
        if _is_watched() if wanted is None else wanted:
            with warnings.catch_warnings(action="ignore"):  # Without ipywidgets, text will do.
                from tqdm.auto import tqdm
            many = total is None or total >= 1000
            self.bar = tqdm(desc="jfuzz", total=total, unit=" inputs", unit_scale=many, leave=False)

    def doing(self, activity: str) -> None:
        if self.bar is not None:
            self.bar.set_description_str(f"jfuzz ({activity})" if activity else "jfuzz")

    def update(self, executions: int, findings: int) -> None:
        if self.bar is not None:
            self.bar.set_postfix_str(f"{findings} found", refresh=False)
            self.bar.update(self.earlier + executions - self.bar.n)

    def expect(self, executions: float) -> None:
        if self.bar is not None and executions < math.inf:
            self.bar.total = int(executions)

    def found(self, finding: Finding) -> None:
        if self.bar is not None:
            from jfuzz._results.report.outline import title_of  # Not needed at `import jfuzz`.

            self.bar.write(f"jfuzz: found {title_of(finding)}", file=sys.stderr)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
