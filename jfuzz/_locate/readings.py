"""Measures what the pictures show: a site on the way from its seed, and the size of each layer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.clock import must_hurry
from jfuzz._core.types import Array, Curve, PyTree, Readings, Site, is_float, is_inexact, is_integer
from jfuzz._jaxpr.analyses.element_maps import is_elementwise
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.running.compact import any_of, first, non_finite
from jfuzz._jaxpr.running.tape import Recorder, Tape, is_large, iteration
from jfuzz._locate.non_finite import is_derivative

_STOPS = 41  # On the way from the seed, with both ends.
_MOST_ITERATIONS = 32  # That count as layers of their own, as in a scan over a model's blocks.


def along_the_way(
    program: Program, arrays: list[Array], site: Site, seed: PyTree, x: PyTree
) -> Readings | None:
    """One element of the site's operand and result, on the straight line from `seed` to `x`."""
    if is_large(program) or jax.tree.map(np.shape, seed) != jax.tree.map(np.shape, x):
        return None
    recorder = Recorder(fused=site.jit_only)

    def at(share: float) -> dict[Node, Tape]:
        leaves = [between(a, b, share) for a, b in zip(*map(jax.tree.leaves, (seed, x)))]
        varies = [False] * len(arrays) + [True] * len(leaves)
        tape = recorder.record(program, [*arrays, *leaves], varies)
        return dict(_at_site(recorder, tape, site, site.iteration))

    start, end = at(0), at(1)
    if not end:
        return None
    node = max(end, key=lambda node: _urgency(node, end[node], site))
    values = {f"result of {site.primitive}": node.outputs[0]}
    if (risky := _risky_operand(node, end[node])) is not None:
        role = "divisor" if (node.name, risky) == ("div", 1) else f"operand of {site.primitive}"
        values = {role: node.inputs[risky], **values}
    element, shape = _element(node, start.get(node), end[node], site), node.outputs[0].aval.shape
    stops = itertools.takewhile(lambda _: not must_hurry(), range(_STOPS))
    reached = {stop: tapes[node] for stop in stops if node in (tapes := at(stop / (_STOPS - 1)))}

    def curve(name: str) -> Curve:
        picked = (np.broadcast_to(tape[values[name]], shape)[element] for tape in reached.values())
        return Curve(name, tuple(map(_number, picked)), tuple(reached))

    return Readings(tuple(map(curve, values)), stops=_STOPS)


def between(seed: Array, x: Array, share: float) -> Array:
    if share in (0, 1) or not (is_inexact(x) or is_integer(x)):
        return x if share >= 0.5 else seed
    wide = np.complex128 if jnp.iscomplexobj(x) else np.float64
    mixed = (1 - share) * np.asarray(seed, wide) + share * np.asarray(x, wide)
    return np.asarray(np.round(mixed) if is_integer(x) else mixed).astype(x.dtype)


def _at_site(
    recorder: Recorder, tape: Tape, site: Site, iterations: Sequence[int]
) -> Iterator[tuple[Node, Tape]]:
    def is_site(node: Node) -> bool:
        return node.name == site.primitive and node.origin.location == (site.file, site.line)

    for node in tape.program.nodes:
        if is_site(node) and not node.bodies and node.outputs[0].aval.size:
            yield node, tape
        elif any(is_site(inner) for body in node.bodies for inner in body.walk()):
            if node.name == "cond":
                yield from _at_site(recorder, recorder.branch(tape, node), site, iterations)
            elif body := iteration(recorder, tape, node, iterations[0] if iterations else 0):
                yield from _at_site(recorder, body, site, iterations[1:])


def _risky_operand(node: Node, tape: Tape) -> int | None:
    moving = [n for n, value in enumerate(node.inputs) if value in tape.varying]
    if not (moving and is_elementwise(node)):
        return None
    return moving[-1] if node.name == "div" else moving[0]


def _urgency(node: Node, tape: Tape, site: Site) -> tuple[bool, float]:
    """Of a line that runs several times. A slope goes wrong where the operand is nearest to 0."""
    risky = _risky_operand(node, tape)
    nearness = -np.abs(tape[node.inputs[risky]]).min() if site.backward and risky is not None else 0
    return any_of(non_finite(tape[node.outputs[0]])), float(nearness)


def _element(node: Node, start: Tape | None, end: Tape, site: Site) -> tuple[int, ...]:
    result, risky = end[node.outputs[0]], _risky_operand(node, end)
    if any_of(bad := non_finite(result)):
        return first(bad)
    if site.backward and risky is not None:
        sizes = np.broadcast_to(np.abs(end[node.inputs[risky]]), result.shape)
        return first(sizes == sizes.min())
    change = np.abs(np.complex128(result) - (np.complex128(start[node.outputs[0]]) if start else 0))
    return first(change == change.max())


def _number(a: Array) -> float | None:
    number = float(abs(a) if np.iscomplexobj(a) else a)
    return number if math.isfinite(number) else None


def by_layer(recorder: Recorder, tapes: Iterator[Tape], site: Site | None) -> Readings:
    """The largest magnitude in each module, or on each line outside any, forward and backward."""
    peaks: dict[bool, dict[str, float]] = {False: {}, True: {}}
    limits: dict[str, float] = {}
    for body, node in (step for tape in tapes for step in _unrolled(recorder, tape)):
        origin = node.origin
        name = origin.scope or f"line {origin.location[1]}"
        name += "".join(f" [{count}]" for count in body.iteration)
        at_fault = site is not None and origin.location == (site.file, site.line)
        for value in node.outputs:
            if is_float(value.aval) and value in body.live and value.aval.size:
                limit, known = float(jnp.finfo(value.aval.dtype).max), peaks[is_derivative(node)]
                known[name] = max(known.get(name, 0), _peak(body[value], limit, at_fault))
                limits[name] = min(limits.get(name, limit), limit)
    layers = tuple(peaks[False] | peaks[True])
    curves = (
        Curve(name, tuple(map(_number, some.values())), tuple(map(layers.index, some)))
        for name, some in (("forward", peaks[False]), ("backward", peaks[True]))
        if some
    )
    return Readings(tuple(curves), layers=layers, limits=tuple(limits[name] for name in layers))


def _peak(a: np.ndarray, limit: float, at_fault: bool) -> float:
    """Masks are filled with -inf or the least float, which says nothing of a layer's size."""
    least, most = float(a.min()), float(a.max())
    if least <= -limit and not at_fault:
        least = float(a.min(where=a > -limit, initial=0))
    return math.inf if math.isnan(most) else max(-least, most)


def _unrolled(recorder: Recorder, tape: Tape) -> Iterator[tuple[Tape, Node]]:
    for node in tape.program.nodes:
        if node.name == "cond":
            yield from _unrolled(recorder, recorder.branch(tape, node))
        elif (
            node.name == "scan" and node.params["length"] <= _MOST_ITERATIONS and not tape.iteration
        ):
            for body in recorder.iterations(tape, node):
                yield from _unrolled(recorder, body)
        else:
            yield tape, node
