"""Arrays in words: which elements changed, and how to say so briefly."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, PyTree, is_float, is_inexact, is_key

MOST_LINES = 4  # Of one row of a report.
SHOWN_WHOLE = 10  # Elements. Enough for the logits of ten classes.


def named_leaves(tree: PyTree, root: str) -> list[tuple[str, np.ndarray]]:
    found, _ = jax.tree.flatten_with_path(tree)
    return [(root + jax.tree_util.keystr(path), to_numpy(leaf)) for path, leaf in found]


def to_numpy(leaf: PyTree) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def widen(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One leaf, as it should be or was (`before`) and as it is (`after`)."""

    name: str
    before: np.ndarray
    after: np.ndarray
    feature_names: tuple[str, ...] | None = None

    @functools.cached_property
    def changed(self) -> np.ndarray:
        a, b = self.before, self.after
        if is_inexact(a) or is_inexact(b):
            a, b = widen(a), widen(b)
        return np.asarray((a != b) & ((a == a) | (b == b)))

    @functools.cached_property
    def difference(self) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            return np.where(self.changed, widen(self.after) - widen(self.before), 0)

    def element_name(self, flat_index: int) -> str:
        if self.feature_names:
            return f"{self.name}[{self.feature_names[flat_index]!r}]"
        return element_name(self.name, self.after.shape, flat_index)


def compare(before: PyTree, after: PyTree, root: str) -> list[Comparison]:
    pairs = zip(named_leaves(before, root), named_leaves(after, root))
    return [Comparison(name, a, b) for (_, a), (name, b) in pairs]


def count_changed(leaves: list[Comparison]) -> tuple[int, int]:
    """How many elements changed, and how many there are."""
    return sum(int(leaf.changed.sum()) for leaf in leaves), sum(leaf.after.size for leaf in leaves)


def largest_changes(leaves: list[Comparison], most: int) -> list[tuple[Comparison, int]]:
    """(leaf, flat index) of the elements that changed most. A change to NaN is the largest."""
    found = []
    for leaf in leaves:
        at = np.flatnonzero(leaf.changed)
        sizes = np.nan_to_num(np.abs(leaf.difference.ravel()[at]), nan=np.inf, posinf=np.inf)
        found += [(sizes[i], leaf, int(at[i])) for i in np.argsort(-sizes, kind="stable")[:most]]
    return [(leaf, index) for _, leaf, index in sorted(found, key=lambda f: -f[0])[:most]]


def element_name(name: str, shape: tuple[int, ...], flat_index: int) -> str:
    return name + str([int(i) for i in np.unravel_index(flat_index, shape)]) if shape else name


def exact(value: np.generic) -> str:
    """The shortest text that reads back as the same value of its dtype."""
    if not is_float(value):
        return str(value)
    number = float(value)
    if not np.isfinite(number):
        return str(number)
    with np.errstate(over="ignore"):
        texts = (f"{number:.{digits}g}" for digits in range(1, 18))
        shortest = float(next(text for text in texts if type(value)(float(text)) == value))
    # A half-precision 65504 also reads back from 65500, but no reader would recognise that.
    return repr(number if number.is_integer() and abs(number) < 1e7 else shortest).removesuffix(
        ".0"
    )


def rounded(value: np.generic) -> str:
    return f"{widen(np.asarray(value)).item():.4g}" if is_inexact(value) else str(value)


def told_apart(a: np.generic, b: np.generic) -> tuple[str, str]:
    """Two values, rounded unless that makes them look the same."""
    return (exact(a), exact(b)) if rounded(a) == rounded(b) else (rounded(a), rounded(b))


def summary(name: str, array: np.ndarray, *, exactly: bool = False) -> str:
    """The values of a small array; for a large one, its bad values or its range."""
    if array.size <= SHOWN_WHOLE:
        return f"{name} = {_nested(array, exactly)}"
    kind = f"{name} is {jnp.dtype(array.dtype).name}{list(array.shape)}"
    wide = widen(array)
    if not np.isfinite(wide).all():
        counts = {"nan": np.isnan(wide).sum(), "inf": np.isinf(wide).sum()}
        bad = " and ".join(f"{count:,} {word}" for word, count in counts.items() if count)
        first = element_name(name, array.shape, int(np.argmin(np.isfinite(wide))))
        return f"{kind} with {bad}, first at {first}"
    least, most = (rounded(array.flat[at]) for at in (wide.argmin(), wide.argmax()))
    return f"{kind}, all {least}" if least == most else f"{kind} from {least} to {most}"


def _nested(array: np.ndarray, exactly: bool) -> str:
    if np.ndim(array) == 0:
        return (exact if exactly else rounded)(array.flat[0])
    return f"[{', '.join(_nested(np.asarray(row), exactly) for row in array)}]"


def brief(a: Array) -> str:
    if is_key(a) or not np.size(a):
        return f"{a.dtype}{list(a.shape)}"
    if np.size(a) > 1:
        return f"[{brief(np.min(a))} .. {brief(np.max(a))}]"
    value = np.asarray(a).item()
    if isinstance(value, float) and abs(value) != 1 and f"{abs(value):.6g}" == "1":
        return repr(value) if np.asarray(a).itemsize > 4 else f"{value:.8g}"  # Just past a limit.
    return f"{value:.6g}" if isinstance(value, float | complex) else str(value)


def widened(leaves: Sequence[Array]) -> list[np.ndarray]:
    return [widen(to_numpy(a)) for a in leaves]


def leaf_names(tree: PyTree, root: str) -> list[str]:
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def at_most(lines: list[str], noun: str) -> list[str]:
    if len(lines) <= MOST_LINES:
        return lines
    return [*lines[: MOST_LINES - 1], f"and {len(lines) - MOST_LINES + 1:,} more {noun}"]
