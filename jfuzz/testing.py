"""Fuzzing inside a test suite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jfuzz._campaign.health import TESTED_NOTHING
from jfuzz._campaign.running import run_campaign
from jfuzz._core.types import PyTree
from jfuzz._results.result import Result

__all__ = ["assert_no_findings"]

_EXECUTIONS = 100_000


def assert_no_findings(fn: Callable[..., PyTree], seeds: PyTree, **run_options: Any) -> Result:
    """Runs `jfuzz.run`, and raises `AssertionError` with its report if anything is found.

    Without `max_executions` or `max_seconds`, the budget is 100,000 executions and no clock
    is read, so a slow or busy machine gives the same verdict as a fast one. A seed that fails as
    given ends the search at once. A search that tested nothing fails too.

    Returns:
        The result, which has no findings.

    Raises:
        KeyboardInterrupt: If the search was interrupted, which must not count as a pass.
    """
    __tracebackhide__ = True  # Makes pytest show the caller's line, not this one.
    if run_options.get("max_executions") is None and run_options.get("max_seconds") is None:
        run_options["max_executions"] = _EXECUTIONS
    result = run_campaign(
        fn, seeds, ends_at_failing_seed=True, **{"progress": False, **run_options}
    )
    if result.stop_reason == "interrupted":
        raise KeyboardInterrupt(str(result))
    if result.findings or any(warning.startswith(TESTED_NOTHING) for warning in result.warnings):
        raise AssertionError(str(result))
    return result
