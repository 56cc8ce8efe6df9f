"""Fuzzing inside a test suite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jfuzz._campaign.running import run
from jfuzz._core.types import PyTree
from jfuzz._results.result import Result

__all__ = ["assert_no_findings"]

_EXECUTIONS = 100_000


def assert_no_findings(fn: Callable[..., PyTree], seeds: PyTree, **run_options: Any) -> Result:
    """Runs `jfuzz.run`, and raises `AssertionError` with its report if anything is found.

    Without `max_executions` or `max_seconds`, the budget is 100,000 executions and no clock
    is read, so a slow or busy machine gives the same verdict as a fast one.

    Returns:
        The result, which has no findings.

    Raises:
        KeyboardInterrupt: If the search was interrupted, which must not count as a pass.
    """
    __tracebackhide__ = True  # Makes pytest show the caller's line, not this one.
    if run_options.get("max_executions") is None and run_options.get("max_seconds") is None:
        run_options["max_executions"] = _EXECUTIONS
    result = run(fn, seeds, **{"progress": False, **run_options})
    if result.stop_reason == "interrupted":
        raise KeyboardInterrupt(str(result))
    if result.findings:
        raise AssertionError(str(result))
    return result
