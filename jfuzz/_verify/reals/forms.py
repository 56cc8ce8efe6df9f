"""Affine forms, which carry each value's slopes forward, for boxes with few inputs.

One pass gives all units a plane, where a backward pass gives one unit a better one. A form is
about a value's linear part, as in `Span`, so biases and rounding cost it nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array
from jfuzz._verify.reals.graph import OWN_ROUNDING, Line, Linear, Span
from jfuzz._verify.reals.linear import Move


class Form(NamedTuple):
    """`terms[0]`, plus each further term times an input from -1 to 1, give or take `rest`."""

    terms: Array
    rest: Array

    @classmethod
    def of_boxes(cls, low: np.ndarray, high: np.ndarray) -> Form:
        middle, reach = low / 2 + high / 2, high / 2 - low / 2
        terms = np.concatenate([middle[:, None], reach[:, None] * np.eye(low.shape[1])], 1)
        return cls(terms, OWN_ROUNDING * np.maximum(-low, high))

    def narrowed(self, span: Span) -> Span:
        reach = jnp.abs(self.terms[1:]).sum(0) + self.rest + span.slack
        reach += OWN_ROUNDING * (reach + jnp.abs(self.terms[0]) + jnp.abs(span.shift))
        low, high = (self.terms[0] + span.shift + side * reach for side in (-1, 1))
        # NaN in a form says nothing, and NaN in an interval stays.
        low, high = (
            jnp.where(low > span.low, low, span.low),
            jnp.where(high < span.high, high, span.high),
        )
        return span._replace(low=low, high=high)


def through_linear(
    op: Linear, forms: Sequence[Form | None], spans: Sequence[Span], width: int
) -> Form:
    """A known input has no form. `width` is the number of terms."""
    fixed = [
        span.low if n in op.given else jnp.zeros_like(span.low) for n, span in enumerate(spans)
    ]
    terms = [form.terms if form else own for form, own in zip(forms, fixed)]
    axes = tuple(0 if form else None for form in forms)
    rest = op.spread(*(form.rest if form else own for form, own in zip(forms, fixed)))
    # An index that is out of bounds may bring in a constant, which the span's shift holds.
    filled = op.value(*fixed) if isinstance(op, Move) and op.given else 0
    return Form(jax.vmap(op.value, axes, axis_size=width)(*terms) - filled, rest - filled)


def between_lines(
    below: Line, above: Line, forms: Sequence[Form | None], spans: Sequence[Span], width: int
) -> Form:
    """With the slopes of the line `above`. `forms` and `spans` are those of the sloped inputs."""
    floor, terms = below.offset, jnp.zeros((width, *above.offset.shape))
    rest = jnp.zeros_like(floor)
    for slope, other, form, span in zip(above.slopes, below.slopes, forms, spans):
        if form:
            reach = span.slack + OWN_ROUNDING * span.magnitude
            ends = span.low - span.shift - reach, span.high - span.shift + reach
            floor += jnp.where(
                slope == other, 0, jnp.minimum(*((other - slope) * end for end in ends))
            )
            terms += jnp.where(slope == 0, 0, slope * form.terms)
            rest += jnp.where(slope == 0, 0, jnp.abs(slope) * form.rest)
    rest += jnp.abs(above.offset - floor) / 2
    rest += OWN_ROUNDING * (rest + jnp.abs(above.offset) + jnp.abs(terms[0]))
    return Form(terms.at[0].add(above.offset / 2 + floor / 2), rest)
