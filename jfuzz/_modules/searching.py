"""Searches one function, in the ways that its tests call it."""

from __future__ import annotations

import dataclasses
import inspect
import re
import reprlib
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jfuzz import domains, objectives
from jfuzz._campaign.running import run
from jfuzz._core import examples
from jfuzz._core.types import Array, InputError, PyTree, first_line, is_inexact, is_integer
from jfuzz._frontends.target import Target
from jfuzz._modules import inferring
from jfuzz._modules.inferring import FIXED, Annotation, Argument
from jfuzz._modules.recording import Call, Function, is_numeric
from jfuzz._results.health import TESTED_NOTHING, HealthWarning, name_of
from jfuzz._results.result import Result
from jfuzz.domains._space import NothingMoves, Space, draw_seeds
from jfuzz.objectives._base import Objective

# Most faults are found in the first stage of a search, which is this long and compiles the soonest.
EXECUTIONS = 4096
_MOST_WAYS, _MOST_TRIED = (
    3,
    8,
)  # Each that is searched compiles anew, and each that is tried traces.
_MOST_SEEDS = 16


class Searched(NamedTuple):
    """`assumed` has a line of code for each argument, and `notes` say what was left out."""

    result: Result
    assumed: list[str]
    notes: list[str]


class Unsearchable(Exception):
    """Its message is the reason."""


def search(function: Function, calls: Sequence[Call], executions: int) -> list[Searched]:
    """One search for each of the commonest ways in which it is called."""
    annotations = inferring.annotations_of(function.original)
    calls = [_with_stated_numbers(call, function, annotations) for call in calls]
    searches: list[Searched] = []
    reasons = []
    for way in _grouped(calls, _way_of)[:_MOST_TRIED]:
        try:
            with jax.enable_x64(way[0].is_x64):
                searches.append(Way(function, annotations, way).search(executions))
        except Unsearchable as reason:
            reasons.append(reason)
        if len(searches) == _MOST_WAYS:
            break
    if not searches:
        raise reasons[0]
    return searches


def _with_stated_numbers(call: Call, function: Function, stated: dict[str, Annotation]) -> Call:
    """A Python number whose annotation gives it a domain is searched like an array."""
    leaves = list(call.leaves)
    for n, (name, _) in enumerate(_places(call)):
        if stated[name].domain is not None and isinstance(leaves[n], int | float | complex):
            leaves[n] = np.asarray(leaves[n])
    return dataclasses.replace(call, leaves=leaves)


def _places(call: Call) -> list[tuple[str, str]]:
    """For each leaf, its argument and its path inside that."""
    paths = jax.tree.leaves_with_path(call.structure.unflatten(call.leaves))
    return [
        (path[0].key, jax.tree_util.keystr(path[1:], simple=True, separator="."))
        for path, _ in paths
    ]


def _way_of(call: Call) -> str:
    """Calls that differ in a flag may differ in what is valid, so they are kept apart."""

    def kind(a: Array) -> object:
        return (a.dtype, is_inexact(a) and np.isinf(a).any()) if is_numeric(a) else a

    return re.sub("0x[0-9a-f]+", "", repr((call.structure, *map(kind, call.leaves), call.is_x64)))


def _shapes_of(call: Call) -> str:
    return repr([np.shape(a) for a in call.leaves if is_numeric(a)])


def _grouped(calls: Sequence[Call], key: Callable[[Call], str]) -> list[list[Call]]:
    """The largest group first."""
    groups: dict[str, list[Call]] = {}
    for call in calls:
        groups.setdefault(key(call), []).append(call)
    return sorted(groups.values(), key=len, reverse=True)


class Way:
    """Calls that differ only in their arrays. The example holds those, by argument."""

    def __init__(
        self, function: Function, stated: dict[str, Annotation], calls: list[Call]
    ) -> None:
        self.function, self.stated, self.calls = function, stated, calls
        self.alike = _grouped(calls, _shapes_of)[0]
        self.first = self.alike[0]
        places = enumerate(_places(self.first))
        self.places = {n: place for n, place in places if is_numeric(self.first.leaves[n])}
        if not self.places:
            raise Unsearchable("the tests pass it no array")

    def search(self, executions: int) -> Searched:
        seeds = examples.stacked([self._example(call.leaves) for call in self.alike[:_MOST_SEEDS]])
        codes = self._codes(holds_labels=True)
        if set(codes.values()) == {FIXED}:
            codes = self._codes(holds_labels=False)
        if set(codes.values()) == {FIXED}:
            raise Unsearchable("each of its arrays holds one value only in the tests")
        domain, assumed = self._domain(codes)
        for name in domain:
            if self.stated[name].domain is not None:
                seeds[name] = _inside(name, self.stated[name].domain, seeds[name])
        try:
            result, notes = _searched(self._callable(), seeds, domain, executions)
        except InputError as error:
            raise Unsearchable(first_line(error)) from error
        untested = [warning for warning in result.warnings if name_of(warning) == TESTED_NOTHING]
        if untested and not result.findings:
            raise Unsearchable(untested[0])
        return Searched(result, assumed + self._others(), notes)

    def _example(self, leaves: Sequence[PyTree] | dict[int, PyTree]) -> dict[str, PyTree]:
        """An argument that holds several arrays becomes a dict of them, by their paths."""
        example: dict[str, PyTree] = {}
        for n, (name, path) in self.places.items():
            example[name] = {**example.get(name, {}), path: leaves[n]} if path else leaves[n]
        return example

    def _callable(self) -> Callable[[dict[str, PyTree]], PyTree]:
        original, call = self.function.original, self.first

        def called(x: dict[str, PyTree], /) -> PyTree:
            leaves = list(call.leaves)
            for n, (name, path) in self.places.items():
                leaves[n] = x[name][path] if path else x[name]
            arguments = call.structure.unflatten(leaves)
            bound = inspect.BoundArguments(inspect.signature(original), arguments)
            output = original(*bound.args, **bound.kwargs)
            arrays = [a for a in jax.tree.leaves(output) if isinstance(a, jax.Array)]
            return arrays[0] if len(arrays) == 1 else arrays

        called.__name__ = self.function.name
        return called

    def _codes(self, holds_labels: bool) -> dict[int, str]:
        """Masks, labels and numbers such as an epsilon move only where nothing else does."""
        codes = {}
        for n, (name, _) in self.places.items():
            values, alike = ([call.leaves[n] for call in some] for some in (self.calls, self.alike))
            if self.stated[name].domain is not None:
                codes[n] = ""
            elif holds_labels and any(n in call.numbers for call in self.calls):
                codes[n] = FIXED
            else:
                codes[n] = inferring.domain_code(values, alike, holds_labels)
        return codes

    def _domain(self, codes: dict[int, str]) -> tuple[dict[str, PyTree], list[str]]:
        """With the annotations that would state it."""
        arguments = {}
        for n, (name, path) in self.places.items():
            axes = None if path else self.stated[name].axes
            arguments[n] = Argument(np.shape(self.first.leaves[n]), axes, codes[n])
        integers = [
            arguments.get(n, Argument((), None, FIXED))
            for n, leaf in enumerate(self.first.leaves)
            if is_integer(leaf) or (type(leaf) is int and leaf > 0)
        ]
        lengths = inferring.varying_axes([*arguments.values()], integers)
        sizes = {name: domains.size(r[0], r[-1]) for name, r in lengths.items()}
        domain, assumed = {}, []
        for name, code in self._example(codes).items():
            if (stated := self.stated[name].domain) is not None:
                domain[name] = stated
                assumed.append(f"# {name} is annotated with {stated!r}")
            elif isinstance(code, dict):
                domain[name] = jax.tree.map(inferring.evaluated, code)
                items = ", ".join(f"{path!r}: {part}" for path, part in code.items())
                assumed.append(f"{name}: Annotated[object, {{{items}}}]")
            else:
                domain[name] = inferring.evaluated(code)
                assumed.append(f"{name}: Annotated[jax.Array, {code}]")
        for n, argument in arguments.items():
            names, name = inferring.axis_names(argument), self.places[n][0]
            if sizes.keys() & names:
                shape = [sizes.get(axis, length) for axis, length in zip(names, argument.shape)]
                domain[name] = domains.arrays(shape, domain[name])
        return domain, assumed + [f"# {n} from {r[0]} to {r[-1]}" for n, r in lengths.items()]

    def _others(self) -> list[str]:
        given = self.first.structure.unflatten(self.first.leaves)
        searched = {name for name, _ in self.places.values()}
        others = [f"{name}={reprlib.repr(given[name])}" for name in given if name not in searched]
        return [f"# {', '.join(others)}"] if others else []


def _inside(name: str, domain: PyTree, seeds: PyTree) -> PyTree:
    """Tests may go outside what an annotation allows. Then the seeds are drawn from that."""
    seeds = examples.as_seeds(seeds)
    like = examples.one_example(seeds)
    try:
        space = Space(domain, like)
    except NothingMoves:
        return seeds
    except InputError as error:
        raise InputError(f"The annotation of {name} doesn't fit its calls. {error}") from error
    try:
        space.check(seeds)
    except InputError:
        return draw_seeds(domain, like, examples.count(seeds))
    return seeds


def _searched(
    fn: Callable[..., PyTree], seeds: PyTree, domain: PyTree, executions: int
) -> tuple[Result, list[str]]:
    def search_for(*checks: Objective) -> Result:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", HealthWarning)  # The report has them.
            result = run(
                fn,
                seeds,
                domain=domain,
                objective=checks,
                max_executions=executions,
                progress=False,
            )
        if result.stop_reason == "interrupted":
            raise KeyboardInterrupt
        return result

    outputs = Target.of(fn, None, False).output_shapes([], examples.as_seeds(seeds))
    if not any(map(is_inexact, jax.tree.leaves(outputs))):
        return search_for(objectives.runtime_error()), []
    values = objectives.non_finite(), objectives.runtime_error()
    try:
        return search_for(*values, objectives.non_finite_grad()), []
    except InputError as error:  # If the gradient isn't the trouble, this is raised again.
        return search_for(*values), [f"its gradient wasn't searched: {first_line(error)}"]
