"""Tighter lines above the ReLUs that read the sources directly.

The chord of `relu(w @ x + b)` sees only the sum, but `x` is in a box. So each term of the sum may
get its own share from 0 to 1, as long as their weighted mean stays the chord's slope. That family
gives the convex hull (Anderson et al., Mathematical Programming 2020). Here all units share one
*tilt* from -1 to 1 for each source, which keeps the work to products of matrices.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

_SPARSE = 0.05  # With a smaller share of weights, as in a convolution, a sparse product is faster.
_BEYOND = 1 + 1e-5  # In place of 1, it keeps the shares from 0 to 1 under rounding.


class Hull(NamedTuple):
    """The first level of a condensed network. Its rows go `reach` to either side of `middle`."""

    weights: np.ndarray | scipy.sparse.csr_array
    sizes: np.ndarray | scipy.sparse.csr_array
    middle: np.ndarray
    reach: np.ndarray

    @classmethod
    def of(cls, weights: np.ndarray, constant: np.ndarray, error: np.ndarray) -> Hull:
        reach = abs(weights).sum(1) + error + 1e-300
        if (weights != 0).mean() < _SPARSE:
            weights = scipy.sparse.csr_array(weights)
        return cls(weights, abs(weights), constant[:, None], reach[:, None])

    def spans(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Where a chord between these bounds is one over the whole box, and so can be tilted."""
        rows = len(self.middle)
        return (low[:rows] == self.middle - self.reach) & (high[:rows] == self.middle + self.reach)

    def tilted(self, tilts: np.ndarray, chord: np.ndarray, tiltable: np.ndarray) -> Tilted:
        lean = self.weights @ tilts / self.reach
        room = (1 - chord) / (_BEYOND - lean), chord / (_BEYOND + lean)
        return Tilted(np.minimum(*room) * tiltable, lean, np.less(*room))

    def follow(
        self, tilted: Tilted, aligned: np.ndarray, rows: np.ndarray, falling: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """How far the lines are above the chords where the level is `rows`, and a gradient.

        `aligned` is the tilts times the sources there. The gradient is that of `falling` times
        the heights in the tilts, by way of the leans.
        """
        moved = tilted.amount * (rows - self.middle)
        rise = tilted.amount * (self.sizes @ aligned) - tilted.lean * moved
        limit = np.where(tilted.meets_one, np.float32(_BEYOND), np.float32(-_BEYOND))
        by_lean = (rise / (limit - tilted.lean) - moved) * falling / self.reach
        return rise, self.weights.T @ by_lean


class Tilted(NamedTuple):
    """A term's share is `chord + amount * (sign(weight) * tilt - lean)`."""

    amount: np.ndarray
    lean: np.ndarray
    meets_one: np.ndarray  # Whether it is the upper limit of the shares that sets `amount`.
