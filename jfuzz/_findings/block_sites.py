"""Names the slice that mishandles the last block of an array, where that block isn't full."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import must_hurry
from jfuzz._core.types import Array, Site, is_key
from jfuzz._findings.steps import executed, site_of
from jfuzz._findings.symptom import Symptom, widened
from jfuzz._jaxpr.evaluate import MOST_ITERATIONS, evaluate
from jfuzz._jaxpr.program import Node, Program
from jfuzz._jaxpr.tape import Recorder

_WHOLE_BLOCKS = "Pad the array to whole blocks and mask the padding, or treat the rest by itself."
_READ_ALL = "Check where the slice ends. If it counts blocks, round their number up, not down."
_MOST_TAILS = 16  # Each takes a few runs.


class _Tail(NamedTuple):
    """The slices of some axis of `length` end at `end`."""

    length: int
    end: int


class BlockSites:
    def __init__(self, program: Program, reference: Program) -> None:
        self.program, self.tails = program, dict[_Tail, Node]()
        for node in program.walk():
            self.tails |= {tail: node for tail in _tails(node) if tail not in self.tails}
        self._own, self._reference = (
            compiling.jit(functools.partial(_outputs, p), compiling.HASTY)
            for p in (program, reference)
        )

    def site(self, symptom: Symptom) -> Site | None:
        return self._unread(symptom) or self._moved_back(symptom)

    def _unread(self, symptom: Symptom) -> Site | None:
        """The result depends on an axis up to a slice's end, and the reference's on the rest."""
        examples = range(len(symptom.arrays), len(symptom.args))
        for tail, node in list(self.tails.items())[:_MOST_TAILS]:
            for leaf in (n for n in examples if not is_key(symptom.args[n])):
                for axis in _axes_of_length(symptom.args[leaf], tail.length):
                    if not must_hurry() and self._ends_at(tail.end, symptom.args, leaf, axis):
                        cause = f"this reads {tail.end:,} of {tail.length:,} places on an axis"
                        evidence = "The reference depends on the others, and this result doesn't."
                        return site_of(node, cause, _READ_ALL, evidence=evidence)
        return None

    def _ends_at(self, end: int, args: Sequence[Array], leaf: int, axis: int) -> bool:
        def notices(run: compiling.Jitted, places: slice) -> bool:
            part, usual = (slice(None),) * axis + (places,), widened(run(list(args)))
            for extreme in (np.min, np.max):  # Both are valid values, as of tokens.
                changed = np.array(args[leaf])
                changed[part] = extreme(changed)
                result = widened(run([*args[:leaf], changed, *args[leaf + 1 :]]))
                if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(usual, result)):
                    return True
            return False

        rest, last = slice(end, None), slice(end - 1, end)
        return (
            not notices(self._own, rest)
            and notices(self._reference, rest)
            and notices(self._own, last)
        )

    def _moved_back(self, symptom: Symptom) -> Site | None:
        """`SilentSites` has the starts that depend on the input. These are the same for a seed."""
        blocks = {n for n in self.program.walk() if n.name == "dynamic_slice" and any(_tails(n))}
        if not (blocks and symptom.is_at_seed):
            return None
        recorder = Recorder(fused=False)
        whole = recorder.record(self.program, symptom.args, ())
        for tape, node in executed(recorder, whole, blocks.__contains__):
            starts = (int(tape[value]) for value in node.inputs[1:])
            for start, size, length in zip(starts, node.params["slice_sizes"], _shape(node)):
                if length - size < start < length:
                    cause = f"a block of {size:,} starts at {start:,}, on an axis of {length:,}"
                    evidence = f"JAX moves it back to {length - size:,}, so it overlaps another."
                    return site_of(
                        node, cause, _WHOLE_BLOCKS, iteration=tape.iteration, evidence=evidence
                    )
        return None


def _outputs(program: Program, args: list[Array]) -> list[Array]:
    return evaluate(program, args, np.int32(MOST_ITERATIONS))[0]


def _axes_of_length(a: Array, length: int) -> list[int]:
    return [axis for axis, size in enumerate(np.shape(a)) if size == length]


def _shape(node: Node) -> tuple[int, ...]:
    return node.inputs[0].aval.shape


def _tails(node: Node) -> Iterator[_Tail]:
    if node.name == "slice":
        ends = node.params["limit_indices"]
    elif node.name == "dynamic_slice":
        ends = [n - n % max(size, 1) for n, size in zip(_shape(node), node.params["slice_sizes"])]
    else:
        return
    yield from (_Tail(length, end) for length, end in zip(_shape(node), ends) if 0 < end < length)
