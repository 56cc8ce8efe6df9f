"""Says which elements of two outputs differ, and how, if some plain relation holds."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from jfuzz._core import values
from jfuzz._core.types import Array
from jfuzz._jaxpr.analyses.differences import distance

_SAME = 1e-4  # The relative gap within which a relation holds.
_FEWEST = 3  # Elements. Any one or two are some multiple of the others.


def first_wrong_element(
    names: Sequence[str], own: Sequence[Array], other: Sequence[Array], wrong: Sequence[np.ndarray]
) -> list[str]:
    """The widest gap among the failing elements of the first output that has any."""
    for name, *sides, mask in zip(names, own, other, wrong):
        if mask.any():
            a, b = map(values.to_numpy, sides)
            at = int(np.where(mask, distance(*values.widened([a, b])), -1).argmax())
            expected, got = values.told_apart(b.flat[at], a.flat[at])
            element = values.element_name(name, mask.shape, at)
            return [f"{element} = {got}, the reference gives {expected}"]
    return []


def pattern_of(
    names: Sequence[str],
    own: Sequence[np.ndarray],
    other: Sequence[np.ndarray],
    wrong: Sequence[np.ndarray],
) -> list[str]:
    """Of the first output that differs, as the later ones may only follow from it."""
    differing = [n for n, mask in enumerate(wrong) if mask.any()]
    if not differing:
        return []
    name, a, b, mask = list(zip(names, own, other, wrong))[differing[0]]
    box = tuple(_extent(mask, axis) for axis in range(mask.ndim))
    parts = [
        ":" if (s.start, s.stop) == (0, n) else f"{s.start}:{s.stop}"
        for s, n in zip(box, mask.shape)
    ]
    block = name if set(parts) <= {":"} else f"{name}[{', '.join(parts)}]"
    if relation := _relation(a[box], b[box]):
        lines = [f"{block} is {relation}"]
    elif relation := _rearrangement(a, b):
        lines = [f"{name} is the reference's, {relation}"]
    elif mask.size > 1:
        inside = f", all in {block}" if block != name else ""
        relation = _relation(a[mask], b[mask])
        each = f", and each is {relation}" if relation else ""
        lines = [f"{mask.sum():,} of {mask.size:,} elements of {name} differ{inside}{each}"]
    else:
        lines = [f"{name} differs"] if len(names) > 1 else []
    others = values.at_most([names[n] for n in differing[1:]], "leaves")
    return [*lines, f"also differing: {', '.join(others)}"] if others else lines


def _extent(mask: np.ndarray, axis: int) -> slice:
    places = np.flatnonzero(mask.any(tuple(n for n in range(mask.ndim) if n != axis)))
    return slice(int(places[0]), int(places[-1]) + 1)


def _holds(a: np.ndarray, b: np.ndarray, gap: float) -> bool:
    return bool(np.abs(a - b).max() <= _SAME * gap * 100 and np.allclose(a, b, _SAME, _SAME * gap))


def _relation(own: np.ndarray, other: np.ndarray) -> str:
    if not (np.isfinite(own).all() and np.isfinite(other).all()) or np.iscomplexobj(own):
        return ""
    if own.size > 1 and not own.any():
        return "0, where the reference's isn't"
    if len(np.unique(other)) < _FEWEST:
        return ""
    gap, factor = np.abs(own - other).max(), (own * other).sum() / np.square(other).sum()
    if _holds(own, -other, gap):
        return "the reference's with the opposite sign"
    shift = (own - other).mean()
    if np.abs(own - other - shift).max() <= _SAME * gap:  # Among large numbers a factor fits too.
        return f"the reference's plus {shift:.4g}"
    if _holds(own, factor * other, gap):
        digits = 4 + max(0, int(-np.log10(abs(factor - 1) + 1e-15)))
        return f"{factor:.{digits}g} times the reference's"
    return f"the reference's plus {shift:.4g}" if _holds(own, other + shift, gap) else ""


def _rearrangement(own: np.ndarray, other: np.ndarray) -> str:
    gap = np.abs(own - other).max()
    if not np.isfinite(gap) or len(np.unique(other)) < _FEWEST:
        return ""
    for first, second in itertools.combinations(range(own.ndim), 2):
        if own.shape[first] == own.shape[second] and _holds(
            own, other.swapaxes(first, second), gap
        ):
            return f"with axes {first} and {second} transposed"
    for axis in range(own.ndim):
        if _holds(own, np.flip(other, axis), gap):
            return f"reversed along axis {axis}"
        a, b = (np.moveaxis(side, axis, 0) for side in (own, other))
        for later, earlier, way in ((a, b, "later"), (b, a, "earlier")):
            if len(a) > _FEWEST and _holds(later[1:], earlier[:-1], gap):
                return f"one place {way} along axis {axis}"
    return "in another order" if _holds(np.sort(own, None), np.sort(other, None), gap) else ""
