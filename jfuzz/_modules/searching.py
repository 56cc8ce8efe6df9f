"""Searches one function, in the ways that its tests call it."""

from __future__ import annotations

import dataclasses
import re
import reprlib
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz import domains, objectives, testing
from jfuzz._core import examples
from jfuzz._core.settings import own_settings
from jfuzz._core.types import InputError, PyTree, first_line, is_inexact, is_integer
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.copies import Copy
from jfuzz._modules import inferring
from jfuzz._modules.inferring import FIXED, Annotation, Argument
from jfuzz._modules.recording import Call, Function, is_numeric
from jfuzz._results.health import TESTED_NOTHING, name_of
from jfuzz._results.result import Finding, Result
from jfuzz.domains._space import NothingMoves, Space, draw_seeds
from jfuzz.objectives._base import Objective

# Most faults are found in the first stage of a search, which is this long and compiles the soonest.
_EXECUTIONS = 4096
_MOST_SEEDS = 16  # Each then gets 256 of those executions.
_MOST_SEARCHED, _MOST_TRACED = 3, 12  # Ways to call a function. A trace costs a tenth of a search.
# Values can't tell soft labels from predictions, nor a log density from any other logarithm.
_LABELS = re.compile(r"(^|_)(label|target|mask)s?$")
# Tests often pass 1, 2, 3 where any order would do.
_GRIDS = re.compile(r"(^|_)(atoms|bins|boundaries|edges|grid|knots|support|times)($|_)")
_LOG_PROBABILITY = re.compile(r"log_?(prob|p[dm]f|cdf|sf|survival|density|lik)")


class Searched(NamedTuple):
    """`assumed` has a line of code for each argument."""

    result: Result
    assumed: list[str]


class Unsearchable(Exception):
    """Its message is the reason."""


def search(function: Function, calls: Sequence[Call]) -> tuple[list[Searched], list[str]]:
    """Searches the commonest way to call it, and those that run other code. Says what it left."""
    stated = inferring.annotations_of(function.original)
    ways = _grouped([_with_stated_numbers(call, stated) for call in calls], _way_of)
    searches: list[Searched] = []
    left_out: list[str] = []
    seen: set[object] = set()
    for number, alike in enumerate(ways):
        if len(searches) == _MOST_SEARCHED or number == _MOST_TRACED:
            left_out.append("the tests call it in more ways than are searched")
            break
        try:
            # What the function warns of, its tests have seen. The report has jfuzz's warnings.
            with jax.enable_x64(alike[0].is_x64), warnings.catch_warnings(action="ignore"):
                way = Way(function, stated, alike)
                if not (searches and way.operations <= seen):
                    searches.append(way.search(left_out))
                    seen |= way.operations
        except Unsearchable as reason:
            left_out.append(str(reason))
    if not searches:
        raise Unsearchable(left_out[0])
    return searches, left_out


def _with_stated_numbers(call: Call, stated: dict[str, Annotation]) -> Call:
    """A Python number whose annotation gives it a domain is searched like an array."""
    leaves = list(call.leaves)
    for n, (name, _) in enumerate(call.places):
        if stated[name].domain is not None and isinstance(leaves[n], int | float | complex):
            leaves[n] = np.asarray(leaves[n])
    return dataclasses.replace(call, leaves=leaves)


def _way_of(call: Call) -> str:
    """Calls that differ in a flag may differ in what is valid, so they are kept apart."""
    kinds = [a.dtype if is_numeric(a) else a for a in call.leaves]
    return re.sub("0x[0-9a-f]+", "", repr((call.structure, kinds, call.is_x64)))


def _shapes_of(call: Call) -> str:
    return repr([a.shape for a in call.leaves if is_numeric(a)])


def _grouped(calls: Sequence[Call], key: Callable[[Call], str]) -> list[list[Call]]:
    """The largest group first."""
    groups: dict[str, list[Call]] = {}
    for call in calls:
        groups.setdefault(key(call), []).append(call)
    return sorted(groups.values(), key=len, reverse=True)


def _in_words(error: Exception) -> str:
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return kind + first_line(error)


class Way:
    """Calls that differ only in their arrays, as a function of an example that holds those."""

    def __init__(self, function: Function, stated: dict[str, Annotation], calls: list[Call]):
        self.function, self.stated, self.calls = function, stated, calls
        self.__name__ = function.name
        self.alike = _grouped(calls, _shapes_of)[0]
        self.first = self.alike[0]
        places = enumerate(self.first.places)
        self.places = {n: place for n, place in places if is_numeric(self.first.leaves[n])}
        if not self.places:
            raise Unsearchable("a call passes it no array")
        rows = [self._example(call.leaves) for call in self.alike[:_MOST_SEEDS]]
        try:
            with own_settings():
                self.seeds = examples.as_seeds(examples.stacked(rows))
                self.outputs = Target.of(self, None, False).output_shapes([], self.seeds)
                program, _ = trace(lambda x: self(x), examples.one_example(self.seeds))
        except Exception as error:
            raise Unsearchable(_in_words(error)) from error
        self.operations = {
            (node.name, node.origin.frames, *(value.aval.dtype for value in node.outputs))
            for node in program.walk()
        }

    def __call__(self, x: dict[str, PyTree], /) -> PyTree:
        call = self.first
        leaves = [jnp.asarray(a) if n in call.numbers else a for n, a in enumerate(call.leaves)]
        for n, (name, path) in self.places.items():
            leaves[n] = x[name][path] if path else x[name]
        named = call.structure.unflatten(leaves)
        positional = [named.pop(name) for name in call.positional]
        output = self.function.original(*positional, **named)
        given = {*map(id, leaves)}  # An NNX object may hold new arrays now.
        written = [a for a in jax.tree.leaves((positional, named)) if id(a) not in given]
        arrays = [a for a in jax.tree.leaves((output, written)) if isinstance(a, jax.Array)]
        return arrays[0] if len(arrays) == 1 else arrays

    def search(self, left_out: list[str]) -> Searched:
        codes = self._codes(moves_all=False)
        if set(codes.values()) == {FIXED}:
            codes = self._codes(moves_all=True)
        if set(codes.values()) == {FIXED}:
            raise Unsearchable("each array of a call has one value throughout")
        domain = self._domain(codes)
        try:
            result = self._result(domain, self._differentiated(codes), left_out)
        except Exception as error:
            raise Unsearchable(_in_words(error)) from error
        untested = [warning for warning in result.warnings if name_of(warning) == TESTED_NOTHING]
        if untested and not result.findings:
            raise Unsearchable(untested[0])
        findings = [finding for finding in result.findings if not self._is_impossible(finding)]
        return Searched(dataclasses.replace(result, findings=findings), self._assumed(codes))

    def _result(self, domain: PyTree, wrt: list[str], left_out: list[str]) -> Result:
        def search_for(*checks: Objective) -> Result:
            # An accepted fault at a seed must not end the search for new ones.
            budget = {"max_executions": _EXECUTIONS, "ends_at_failing_seed": False}
            with testing._chosen_cache():
                options = {"domain": domain, "objective": checks, **budget}
                return testing._search(self, self.seeds, options)

        if not any(map(is_inexact, jax.tree.leaves(self.outputs))):
            return search_for(objectives.runtime_error())
        of_values = objectives.non_finite(), objectives.runtime_error()
        if not wrt:
            return search_for(*of_values)
        try:
            return search_for(*of_values, objectives.non_finite_grad(wrt=wrt))
        except Exception as error:
            result = search_for(*of_values)  # It raises again, unless the gradient was the cause.
            left_out.append(f"its gradient can't be taken: {_in_words(error)}")
            return result

    def _is_impossible(self, finding: Finding) -> bool:
        """Whether it is a log probability of minus infinity, which float64 shows to be right."""
        outputs = [np.asarray(a) for a in jax.tree.leaves(finding.output) if is_inexact(a)]
        is_log = _LOG_PROBABILITY.search(self.function.name.rpartition(".")[2])
        if not is_log or all(np.isfinite(a).all() for a in outputs):
            return False
        with own_settings():
            wide = jax.jit(Copy(lambda x: self(x), np.dtype(np.float64)))(finding.input)
        pairs = zip(outputs, filter(is_inexact, jax.tree.leaves(wide)))
        return all((np.isfinite(a) | (a == -np.inf) & (b == -np.inf)).all() for a, b in pairs)

    def _example(self, leaves: Sequence[PyTree] | dict[int, PyTree]) -> dict[str, PyTree]:
        """An argument that holds several arrays becomes a dict of them, by their paths."""
        example: dict[str, PyTree] = {}
        for n, (name, path) in self.places.items():
            example[name] = {**example.get(name, {}), path: leaves[n]} if path else leaves[n]
        return example

    def _codes(self, moves_all: bool) -> dict[int, str]:
        """Empty where an annotation states the domain.

        Masks stay unless it `moves_all`. So does `self`, whose constructor may tie its arrays.
        """
        codes = {}
        for n, (name, _) in self.places.items():
            values, alike = ([call.leaves[n] for call in some] for some in (self.calls, self.alike))
            if self.stated[name].domain is not None:
                codes[n] = ""
            elif not moves_all and (name == "self" or inferring.is_mask(values)):
                codes[n] = FIXED
            else:
                codes[n] = inferring.domain_code(values, alike, bool(_GRIDS.search(name)))
        return codes

    def _differentiated(self, codes: dict[int, str]) -> list[str]:
        """What moves, but for labels; and `self`, which holds the params."""
        names = set()
        for n, (name, _) in self.places.items():
            is_data = codes[n] and (codes[n] == FIXED or _LABELS.search(name))
            if is_inexact(self.first.leaves[n]) and (name == "self" or not is_data):
                names.add(name)
        return sorted(names)

    def _domain(self, codes: dict[int, str]) -> dict[str, PyTree]:
        domain = {}
        for name, code in self._example(codes).items():
            if (stated := self.stated[name].domain) is None:
                domain[name] = jax.tree.map(inferring.evaluated, code)
            else:
                domain[name], self.seeds[name] = stated, _inside(name, stated, self.seeds[name])
        arrays = {
            n: Argument(
                self.first.leaves[n].shape, None if path else self.stated[name].axes, codes[n]
            )
            for n, (name, path) in self.places.items()
        }
        indices = [
            arrays.get(n, Argument((), None, FIXED))
            for n, leaf in enumerate(self.first.leaves)
            if is_integer(leaf) or (type(leaf) is int and leaf > 0)
        ]
        for n, shape in inferring.varying_shapes(arrays, indices).items():
            name, _ = self.places[n]
            domain[name] = domains.arrays(shape, domain[name])
        return domain

    def _assumed(self, codes: dict[int, str]) -> list[str]:
        """The annotations that would state the domain, and the arguments that aren't arrays."""
        lines, by_name = [], self._example(codes)
        for name, value in self.first.structure.unflatten(self.first.leaves).items():
            if name not in by_name:
                lines.append(f"# {name} is {reprlib.repr(value)}")
            elif self.stated[name].domain is not None:
                lines.append(f"# {name} is annotated with {self.stated[name].domain!r}")
            elif isinstance(code := by_name[name], dict):
                items = ", ".join(f"{path!r}: {part}" for path, part in code.items())
                lines.append(f"{name}: Annotated[object, {{{items}}}]")
            else:
                lines.append(f"{name}: Annotated[jax.Array, {code}]")
        return lines


def _inside(name: str, domain: PyTree, seeds: PyTree) -> PyTree:
    """Tests may go outside what an annotation allows. Then the seeds are drawn from that."""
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
