"""Outputs that depend on parts of the input that they shouldn't.

The function runs again on variants of the input, in which only those parts differ. What takes
their place comes from the same example, so a variant is as ordinary as the input is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.noise import mix
from jfuzz._core.types import Array, InputError, PyTree, Site, choose, is_inexact, is_key
from jfuzz._core.values import MOST_LINES
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.analyses.held import run_holding_masks
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._locate.case import Case
from jfuzz._locate.leaks import leak_site
from jfuzz.objectives._base import Objective, Options, Shown, Trial, Verdict, require_number
from jfuzz.objectives._variants import Variants, later_positions, marked_elements, other_rows

_SKETCHED_VARIANTS = 4  # Of each input, in the search. Confirming tries them all.
_ROUNDINGS = 4  # In the output's dtype, the least gap that counts.


def rows_mix(axis: int = 0, *, atol: float = 1e-5, rtol: float = 1e-3) -> Objective:
    """Fails where a row of the output depends on another row of the input.

    One example is a whole batch. Leaves without that many rows on `axis` are left alone.

    Args:
        axis: Where the rows are, in the input and in the output.
        atol, rtol: An output must move by more than `atol + rtol * abs(y)`.
    """
    return RowsMix(atol, rtol, axis=_require_axis(axis))


def sees_future(axis: int = 0, *, atol: float = 1e-5, rtol: float = 1e-3) -> Objective:
    """Fails where a position of the output depends on a later position of the input.

    Args:
        axis: Where the positions are, in the input and in the output.
        atol, rtol: An output must move by more than `atol + rtol * abs(y)`.
    """
    return SeesFuture(atol, rtol, axis=_require_axis(axis))


def depends_on(
    where: Callable[..., PyTree], *, atol: float = 1e-5, rtol: float = 1e-3
) -> Objective:
    """Fails where any output depends on the elements that `where(x)` marks, such as padding.

    Args:
        where: Returns bools for the leading axes of `x`. For an example with several leaves,
            it returns them in the example's structure, and may leave some out.
        atol, rtol: An output must move by more than `atol + rtol * abs(y)`.
    """
    if not callable(where):
        raise InputError(f"depends_on needs a function where(x) that returns bools, not {where!r}.")
    return DependsOn(atol, rtol, where=where)


def _require_axis(axis: object) -> int:
    if not isinstance(axis, int | np.integer) or isinstance(axis, bool):
        raise InputError(f"axis must be an int, not {axis!r}.")
    return int(axis)


class _Widest(NamedTuple):
    """The output element that moved furthest past its tolerance, which an `excess` of 1 is."""

    excess: Array
    variant: Array
    leaf: Array
    index: Array  # Flat.


class _Leak(Objective):
    weight = 1.0
    reruns = is_sketched = True
    reports_margin = False
    kept_share = 0.5  # A smaller change would only make the leak harder to see.
    test = """\
outputs = [{fn}({args}) for x in (x, jax.tree.structure(x).unflatten(changed))]
got, wanted = (np.asarray(jax.tree.leaves(y)[leaf]).flat[index] for y in outputs)
rtol = max({rtol}, 4 * jnp.finfo(got.dtype).eps) if jnp.issubdtype(got.dtype, jnp.inexact) else 0
np.testing.assert_allclose(np.complex128(wanted), np.complex128(got), rtol=rtol, atol={atol})
"""
    remedy: ClassVar[str]

    def __init__(self, atol: float, rtol: float, **options: PyTree) -> None:
        super().__init__(
            **options, atol=require_number("atol", atol), rtol=require_number("rtol", rtol)
        )

    def variants(self, target: Target, x: PyTree, outputs: Sequence[Array]) -> Variants:
        raise NotImplementedError

    def change(self, names: str, places: list[int]) -> str:
        """In words, from the names of the leaves and the places on their axis."""
        raise NotImplementedError

    def sketch(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        return self.observe(target, arrays, x, y, thorough=False)

    def observe(
        self, target: Target, arrays: list[Array], x: PyTree, y: PyTree, thorough: bool = True
    ) -> PyTree:
        program, shapes = trace(lambda *args: target(*args), arrays, x)
        leaves, outputs = jax.tree.leaves(x), jax.tree.leaves(shapes)
        variants = self.variants(target, x, outputs)
        numbers = np.arange(variants.total, dtype=np.int32)
        if not thorough and variants.total > _SKETCHED_VARIANTS:
            numbers = _drawn(leaves, variants.total)

        def run(carry: tuple[list[Array], _Widest], number: Array) -> PyTree:
            usual, widest = carry
            variant = variants.make(jnp.maximum(number, 0))
            changed = choose(number < 0, leaves, variant.leaves)
            y, ended = run_holding_masks(program, arrays, leaves, changed, variants.held)
            y = [jax.random.key_data(a) if is_key(a) else a for a in y]
            usual = choose(number < 0, y, usual)
            for leaf, (a, b, guarded) in enumerate(zip(usual, y, variant.guarded)):
                if guarded is not None and a.size and not is_key(outputs[leaf]):
                    excess = jnp.where(
                        guarded & ended,
                        _excess(a, b, self.options["atol"], self.options["rtol"]),
                        0,
                    ).ravel()
                    index = lax.argmax(lax.stop_gradient(excess), 0, np.int32)
                    here = _Widest(excess.max(), number, np.int32(leaf), index)
                    widest = choose(here.excess > widest.excess, here, widest)
            moves = [(a != b).any() for a, b in zip(leaves, changed) if not is_key(a)]
            return (usual, widest), jnp.array(moves, bool).any()

        # The input itself runs first, in the same compiled body, so that all runs round alike.
        blank = [jax.eval_shape(jax.random.key_data, a) if is_key(a) else a for a in outputs]
        start = (
            [jnp.zeros(a.shape, a.dtype) for a in blank],
            _Widest(np.float32(0), *[np.int32(0)] * 3),
        )
        (_, widest), moved = lax.scan(
            run, start, jnp.concatenate([np.array([-1], np.int32), numbers])
        )
        found = {"excess": widest.excess, "tested": moved.any()}
        if not thorough:
            return found
        variant = variants.make(jnp.maximum(widest.variant, 0))
        found |= {"leaf": widest.leaf, "index": widest.index, "held": np.array(variants.held)}
        return found | {"input": variant.leaves, "marked": variant.marked}

    def judge(self, trial: Trial) -> Verdict:
        excess = trial.observed["excess"]
        return Verdict(excess > 1, (-jnp.log(excess + 1e-12),), trial.observed["tested"], excess)

    def locate(self, case: Case) -> Site | None:
        return leak_site(case, self.change, self.remedy)

    def expected(self, trial: Trial) -> PyTree:
        return trial.observed

    @classmethod
    def test_for(cls, finding: Shown, options: Options) -> tuple[str | None, dict[str, PyTree]]:
        seen = finding.expected
        if seen["held"].any():  # Only jfuzz can keep the function's masks as they were.
            return "", {}
        return cls.test, {
            "changed": [*seen["input"]],
            "leaf": int(seen["leaf"]),
            "index": int(seen["index"]),
        }


class RowsMix(_Leak):
    factory = "rows_mix"
    remedy = "Keep the batch axis out of this operation, or put the layer in evaluation mode."

    def variants(self, target: Target, x: PyTree, outputs: Sequence[Array]) -> Variants:
        return other_rows(self.options["axis"], target, x, outputs)

    def change(self, names: str, places: list[int]) -> str:
        if len(places) == 1:
            return f"row {places[0]} of {names} changes"
        listed = ", ".join(map(str, places[:MOST_LINES])) + (
            ", ..." if len(places) > MOST_LINES else ""
        )
        return f"rows {listed} of {names} change"


class SeesFuture(_Leak):
    factory = "sees_future"
    remedy = "Make it causal: mask later positions, or pad and shift from the left only."

    def variants(self, target: Target, x: PyTree, outputs: Sequence[Array]) -> Variants:
        return later_positions(self.options["axis"], target, x, outputs)

    def change(self, names: str, places: list[int]) -> str:
        return f"positions {places[0]} and later of {names} change"


class DependsOn(_Leak):
    factory = "depends_on"
    remedy = "Leave those elements out of what this operation hands to the others."

    def variants(self, target: Target, x: PyTree, outputs: Sequence[Array]) -> Variants:
        return marked_elements(self.options["where"], target, x, outputs)

    def change(self, names: str, places: list[int]) -> str:
        return f"the marked elements of {names} change"


def _drawn(leaves: Sequence[Array], count: int) -> Array:
    """Numbers of variants that follow from the input's bits, so that a search meets them all."""
    digest = jnp.uint32(0)
    for a in (lax.stop_gradient(a) for a in leaves if not is_key(a)):
        bits = lax.bitcast_convert_type(jnp.real(a).astype(np.float32), np.uint32).ravel()
        digest += mix(bits + np.arange(bits.size, dtype=np.uint32)).sum(dtype=np.uint32)
    draws = mix(digest + np.arange(_SKETCHED_VARIANTS, dtype=np.uint32))
    return (draws % np.uint32(count)).astype(np.int32)


def _excess(usual: Array, now: Array, atol: float, rtol: float) -> Array:
    """The gap as a multiple of the tolerance. Integers and bools have none."""
    if not is_inexact(usual):
        return jnp.where(usual != now, np.float32(2), 0)
    rtol = max(rtol, _ROUNDINGS * float(jnp.finfo(usual.dtype).eps))
    usual, now = (a.astype(jnp.promote_types(a.dtype, np.float32)) for a in (usual, now))
    excess = (jnp.abs(now - usual) / (atol + rtol * jnp.abs(usual) + 1e-30)).astype(np.float32)
    same = (usual == now) | (jnp.isnan(usual) & jnp.isnan(now))
    return jnp.where(same, 0, jnp.where(jnp.isnan(excess), np.inf, excess))
