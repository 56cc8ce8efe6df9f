"""Fuzzing inside a test suite."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
import os
import pathlib
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jfuzz._campaign import resuming
from jfuzz._campaign.running import run, run_campaign
from jfuzz._core import examples
from jfuzz._core.sharding import host_copy
from jfuzz._core.types import InputError, PyTree, take
from jfuzz._findings.memory import Memory
from jfuzz._findings.replaying import replay
from jfuzz._frontends.target import Target, arrays_of, named_arrays, with_arrays
from jfuzz._results import health
from jfuzz._results.fields import PASSING
from jfuzz._results.result import Result
from jfuzz.domains._shapes import Shapes
from jfuzz.domains._space import Space
from jfuzz.domains._weights import Weights
from jfuzz.objectives import non_finite
from jfuzz.objectives._base import as_objectives

__all__ = ["assert_no_findings", "fuzz"]

_EXECUTIONS = 100_000
_FEWEST_EXECUTIONS = 64  # That a scaled budget keeps, so that the search tests something.


def assert_no_findings(
    fn: Callable[..., PyTree],
    seeds: PyTree = None,
    *,
    allow: Iterable[str] = (),
    **run_options: Any,
) -> Result:
    """Runs `jfuzz.run`, and raises `AssertionError` with its report unless it passed.

    Without `max_executions` or `max_seconds`, a quick proof of finiteness is tried. If there is
    none, the budget is 100,000 executions with no time limit, so a slow or busy machine gives the
    same verdict as a fast one. A seed that fails as given ends the search at once. An inconclusive
    search fails too.

    Args:
        allow: The names of the warnings that are not to make it inconclusive.

    Returns:
        The result, which has no findings.

    Raises:
        KeyboardInterrupt: If the search was interrupted, which must not count as a pass.
    """
    __tracebackhide__ = True  # Makes pytest show the caller's line, not this one.
    allowed = health.allowed(allow)
    with _chosen_cache():
        result = _search(fn, seeds, run_options)
    if result.status_allowing(allowed) not in PASSING:
        raise AssertionError(str(result))
    return result


def fuzz(
    domain: Mapping[str, PyTree], *, allow: Iterable[str] = (), **run_options: Any
) -> Callable[[Callable[..., PyTree]], Callable[..., None]]:
    """Decorates a pytest test, so that jfuzz searches its arguments for a failure.

    The test returns a value instead of asserting. By default, that value must be finite.

    The function's other parameters are pytest's, so they may be fixtures or parametrized. A
    failure is remembered in `.jfuzz` beside the test's file, and is tried first the next time.

    Args:
        domain: A domain for each parameter to search, by name.
        allow: As for `assert_no_findings`.
        run_options: Those of `jfuzz.run`, with the defaults of `assert_no_findings` and
            `max_findings=1`. `seeds` go by name too. `params` are passed under that name.
    """
    if not (isinstance(domain, Mapping) and domain):
        raise InputError(
            "fuzz takes a dict from the test's parameters to their domains, as in "
            f'@fuzz({{"x": domains.arrays((3,), domains.box(0, 1))}}), not {domain!r}.'
        )
    if unknown := run_options.keys() - {*inspect.signature(run).parameters} - {"fn"}:
        raise InputError(f"fuzz takes the options of jfuzz.run, which has no {min(unknown)}.")
    options = {"max_findings": 1, **run_options, "domain": dict(domain)}
    seeds, allowed = options.pop("seeds", None), health.allowed(allow)
    own = {*domain, *["params"] * (options.get("params") is not None)}

    def decorate(test: Callable[..., PyTree]) -> Callable[..., None]:
        whole = inspect.signature(test)
        if missing := own - {*whole.parameters}:
            raise InputError(f"{test.__name__} has no parameter {min(missing)} for fuzz to fill.")
        others = [parameter for name, parameter in whole.parameters.items() if name not in own]
        signature = inspect.Signature(others)

        @functools.wraps(test)
        def fuzzed(*args: object, **kwargs: object) -> None:
            __tracebackhide__ = True
            given = functools.partial(test, **signature.bind_partial(*args, **kwargs).arguments)
            fn: Callable[..., PyTree] = lambda x: given(**x)  # noqa: E731
            if options.get("params") is not None:
                fn = lambda params, x: given(params=params, **x)  # noqa: E731
            fn.__name__ = test.__name__
            with _chosen_cache():
                report = _failure(fn, seeds, options, allowed, _memory_of(test, seeds, options))
            if report:
                raise AssertionError(report)

        fuzzed.__signature__ = signature  # type: ignore[attr-defined]
        return fuzzed

    return decorate


def _failure(
    fn: Callable[..., PyTree],
    seeds: PyTree,
    options: dict[str, Any],
    allowed: list[str],
    memory: Memory,
) -> str:
    """The report, if the test fails."""
    if still := _replayed(fn, memory.recall(like=seeds), options):
        return f"{still}\n\nThis failure was remembered in {memory.path}."
    memory.forget()
    result = _search(fn, seeds, options)
    if not result.findings:
        return "" if result.status_allowing(allowed) in PASSING else str(result)
    try:
        memory.keep(result)
    except (OSError, InputError) as error:
        return f"{result}\n\nThis failure can't be remembered: {error}"
    return f"{result}\n\nThe next run tries this input first. It is saved in {memory.path}."


def _replayed(
    fn: Callable[..., PyTree], saved: Result | None, options: dict[str, Any]
) -> Result | None:
    """What still fails, if it is valid. Any other trouble is the search's to explain."""
    if saved is None:
        return None
    with contextlib.suppress(InputError):
        checks = as_objectives(objective := options.get("objective") or non_finite())
        findings = [f for f in saved.findings if any(f.objective == c.name for c in checks)]
        for finding in findings:
            row = examples.as_seeds(take(host_copy(finding.input), None))
            Space(Shapes(options["domain"], row).domain, examples.one_example(row)).check(row)
            if finding.params is not None and not _holds_params(fn, finding.params, options):
                return None
        call = {"params": options.get("params"), "batched": options.get("batched", False)}
        saved = dataclasses.replace(saved, findings=findings)
        still = replay(fn, saved, objective=objective, **call)
        return still if still.findings else None
    return None


def _holds_params(fn: Callable[..., PyTree], moved: PyTree, options: dict[str, Any]) -> bool:
    """Whether remembered params are in the domain around today's."""
    if (domain := options.get("params_domain")) is None:
        return False
    params = options["params"]
    weights = Weights(domain, Target.of(fn, params, False), arrays_of(params), 1)
    return weights.holds(arrays_of(params), arrays_of(with_arrays(params, named_arrays(moved))))


def _memory_of(test: Callable[..., PyTree], seeds: PyTree, options: dict[str, Any]) -> Memory:
    file = pathlib.Path(inspect.getfile(inspect.unwrap(test))).absolute()
    # It reads as "tests/test_a.py::TestB::test_c[float16] (call)", in a worker of xdist too.
    current = os.environ.get("PYTEST_CURRENT_TEST", "").partition("::")[2].rpartition(" ")[0]
    name = current if test.__name__ in current else f"{current} {test.__qualname__}"
    domains = repr((options["domain"], options.get("params_domain")))
    leaves = jax.tree.leaves(seeds)
    search = re.sub("0x[0-9a-f]+", "", domains) + resuming.digest(leaves) * bool(leaves)
    return Memory(file.parent / ".jfuzz", f"{file.stem} {name}", search)


def _search(fn: Callable[..., PyTree], seeds: PyTree, run_options: dict[str, Any]) -> Result:
    options = {"progress": False, "ends_at_failing_seed": True, **run_options}
    if options.get("max_executions") is None and options.get("max_seconds") is None:
        options |= {"max_executions": _EXECUTIONS, "is_usual_budget": True}
    if (factor := _option("jfuzz_budget") or 1) != 1:
        if isinstance(count := options.get("max_executions"), numbers.Real):
            options["max_executions"] = max(math.ceil(float(count) * factor), _FEWEST_EXECUTIONS)
        if isinstance(seconds := options.get("max_seconds"), numbers.Real):
            options["max_seconds"] = seconds * factor
    result = run_campaign(fn, seeds, **options)
    if result.stop_reason == "interrupted":
        raise KeyboardInterrupt(str(result))
    return result


def _option(name: str) -> Any:
    """Of the pytest run in progress; None without one, or without the plugin."""
    configs = getattr(sys.modules.get("pytest_jfuzz"), "configs", None)
    return configs[-1].getoption(name) if configs else None


def _chosen_cache() -> contextlib.AbstractContextManager[None]:
    if (choice := _option("jfuzz_cache")) is None:
        return contextlib.nullcontext()
    from jfuzz._core import disk_cache  # Not needed at `import jfuzz`.

    return disk_cache.turned_on() if choice == "on" else disk_cache.turned_off()
