"""The operations of one recorded execution, and their values in words."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jfuzz._core.types import Array, Operation, Site, is_key
from jfuzz._jaxpr.program import Node
from jfuzz._jaxpr.tape import Recorder, Tape

MOST_REPLAYED = 2000  # Iterations of one loop. Each is run again from the host.


def executed(
    recorder: Recorder, tape: Tape, wanted: Callable[[Node], bool]
) -> Iterator[tuple[Tape, Node]]:
    """Each wanted operation in the order of execution, with the tape that holds its values."""
    for node in tape.program.nodes:
        if wanted(node):
            yield tape, node
        if not any(wanted(inner) for body in node.bodies for inner in body.walk()):
            continue
        if node.name == "cond":
            bodies: Any = [recorder.branch(tape, node)]
        else:
            bodies = itertools.islice(recorder.iterations(tape, node), MOST_REPLAYED)
        for body in bodies:
            yield from executed(recorder, body, wanted)


def site_of(node: Node, cause: str, remedy: str, primitive: str = "", **fields: Any) -> Site:
    """A site whose cause is a sentence."""
    site = node.origin.site(primitive or node.name)
    step = Operation(site.primitive, site.file, site.line, False, (), cause)
    return dataclasses.replace(site, chain=(step,), remedy=remedy, **fields)


def brief(a: Array) -> str:
    if is_key(a) or not np.size(a):
        return f"{a.dtype}{list(a.shape)}"
    if np.size(a) > 1:
        return f"[{brief(np.min(a))} .. {brief(np.max(a))}]"
    value = np.asarray(a).item()
    if isinstance(value, float) and abs(value) != 1 and f"{abs(value):.6g}" == "1":
        return repr(value) if np.asarray(a).itemsize > 4 else f"{value:.8g}"  # Just past a limit.
    return f"{value:.6g}" if isinstance(value, float | complex) else str(value)
