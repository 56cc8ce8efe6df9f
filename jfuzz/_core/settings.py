"""JAX's debugging settings, which are about the user's code and not about the search."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax
import numpy as np


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """NaN and infinity are ordinary values to a fuzzer. This holds for one thread and one block."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        np.errstate(all="ignore"),
    ):
        yield
