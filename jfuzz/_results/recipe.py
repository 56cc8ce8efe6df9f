"""How a finding was checked, as plain data: enough to check it again or to write a test."""

from __future__ import annotations

import dataclasses
import numbers
import sys
from typing import Any

from jfuzz._core.types import PyTree
from jfuzz._frontends.arguments import judges_items
from jfuzz._frontends.host.calling import known_caller
from jfuzz._frontends.host.function import HostFunction
from jfuzz._frontends.target import Target
from jfuzz.objectives._base import Named, Objective


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Functions are named as `"module:name"`, or `""` where no import would reach them.

    Attributes:
        function: The function under test.
        takes_params: Whether the call is `fn(params, x)`.
        factory: The function of `jfuzz.objectives` that made the objective, or `""`.
        values: The factory's arguments that are numbers, strings or None.
        functions: Its other arguments.
        unpacked: Those of `"fn"` and the `functions` that take the example's items.
        unpacked_params: Those that take the items of a tuple of params.
        by_step: Whether the objective judged each step of a rollout.
        hosted: Those of `"fn"` and the `functions` that were called on the host, each with its
            timeout or None.
        writes: Whether what the function writes into NNX objects was judged.
        differentiated: The leaves of the params' arrays and the example that had a gradient taken.
        still_leaves: Those of the example that the domain couldn't move.
        runs_alone: Whether the function has a kernel or a mesh, which a plain call may not run.
        spread: For each leaf of an example that was sharded, the mesh's axes along each of its own.
        widened: The dtype in which those got each leaf of the example, if JAX's was narrower.
    """

    function: str = ""
    takes_params: bool = False
    batched: bool = False
    factory: str = ""
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    functions: dict[str, str] = dataclasses.field(default_factory=dict)
    unpacked: tuple[str, ...] = ()
    unpacked_params: tuple[str, ...] = ()
    by_step: bool = False
    hosted: dict[str, float | None] = dataclasses.field(default_factory=dict)
    widened: tuple[str, ...] = ()
    writes: bool = False
    differentiated: tuple[int, ...] | None = None
    still_leaves: tuple[int, ...] = ()
    runs_alone: bool = False
    spread: tuple[tuple[str | tuple[str, ...] | None, ...], ...] = ()

    @property
    def options(self) -> dict[str, PyTree]:
        """The factory's arguments, with names in place of functions."""
        return self.values | {name: Named(path) for name, path in self.functions.items()}

    @classmethod
    def of(cls, target: Target, objective: Objective) -> Recipe:
        values: dict[str, Any] = {}
        functions = {}
        for name, value in objective.options.items():
            if value is None or isinstance(value, str | int):
                values[name] = value
            elif isinstance(value, list | tuple):
                values[name] = " ".join(value)
            elif isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
                values[name] = float(value)
            else:
                functions[name] = import_path(value)
        called = {"fn": target.fn} | {name: objective.options[name] for name in functions}
        callers = {name: caller for name, fn in called.items() if (caller := known_caller(fn))}
        ways = {name: target.unpacking_of(fn) for name, fn in called.items()}
        ways |= {name: caller.unpacking for name, caller in callers.items() if caller.unpacking}
        unpacked = tuple(
            name
            for name, fn in called.items()
            if (judges_items(fn) if name == "prop" else ways[name].example)
        )
        of_params = tuple(name for name, way in ways.items() if way.params)
        hosted = {name: caller.function.timeout for name, caller in callers.items()}
        call = import_path(target.fn), target.structure is not None, target.batched
        by_step = objective.called is not None and objective.observes(target)
        recipe = cls(
            *call, objective.factory, values, functions, unpacked, of_params, by_step, hosted
        )
        widened = next((caller.session.widened for caller in callers.values()), ())
        return dataclasses.replace(
            recipe,
            widened=widened,
            writes=bool(objective.options.get("state")) and target.may_write,
            differentiated=target.differentiated.get(objective.factory),
            still_leaves=tuple(sorted(target.still_leaves)),
            spread=tuple(map(tuple, target.layout.example)) if target.layout else (),
        )


def import_path(thing: Any) -> str:
    """`"module:name"` if importing that gives `thing` in another process, else `""`."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", "")
    if not isinstance(module, str) or module == "__main__":
        return ""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    is_marked = isinstance(thing, HostFunction) and found is thing.__wrapped__
    return f"{module}:{name}" if found is thing or is_marked else ""
