"""How far a finding's params are from the given ones."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from jfuzz._core import values
from jfuzz._core.types import Array
from jfuzz._core.values import counted

_MOST_NAMED = 3  # Weights, or arrays if more have changed.


def in_words(arrays: Iterable[tuple[str, Array, Array]]) -> tuple[str, ...]:
    """For (name, as given, as found). It widens one array at a time, since a model may be large."""
    size = changed = 0
    largest = relative = 0.0
    singles: list[str] = []
    wholes: list[tuple[int, str]] = []
    for name, given, found in arrays:
        leaf = values.Comparison(name, values.to_numpy(given), values.to_numpy(found))
        at, size = np.flatnonzero(leaf.changed), size + leaf.after.size
        if not len(at):
            continue
        was, now = leaf.before.ravel()[at], leaf.after.ravel()[at]
        moves = np.abs(values.widen(now) - values.widen(was))
        with np.errstate(divide="ignore"):
            relative = max(relative, (moves / np.abs(values.widen(was))).max())
        changed, largest = changed + len(at), max(largest, moves.max())
        for n in range(min(len(at), _MOST_NAMED)):
            before = values.told_apart(was[n], now[n])[0]
            singles.append(f"{leaf.element_name(at[n])} = {values.exact(now[n])}, was {before}")
        same = f"all to {values.exact(now[0])}" if len(at) > 1 and (now == now[0]).all() else ""
        how = same or f"by up to {moves.max():.3g}"
        wholes.append((len(at), f"{name}: {len(at):,} of {leaf.after.size:,}, {how}"))
    if not changed:
        return ("as given",)
    head = f"{changed:,} of {counted(size, 'weight')} changed, by up to {largest:.3g}"
    head += f" and {100 * relative:.3g}% of their size" if relative < np.inf else ""
    if changed <= _MOST_NAMED:
        return head, *singles
    lines, more = [text for _, text in sorted(wholes, reverse=True)], len(wholes) - _MOST_NAMED
    return head, *lines[:_MOST_NAMED], *[f"and {counted(more, 'more array')}"] * (more > 0)
