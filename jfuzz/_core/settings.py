"""JAX's debugging settings, which are about the user's code and not about the search."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterator, Mapping

import jax
import numpy as np

_users_errstate = contextvars.ContextVar[Mapping[str, object]]("the user's np.errstate")


def users_errstate() -> Mapping[str, object]:
    """The arguments of `np.errstate` that held before `own_settings`."""
    return _users_errstate.get({**np.geterr(), "call": np.geterrcall()})


def is_own_work() -> bool:
    """Whether this is inside `own_settings`, where it is jfuzz that calls the user's function."""
    return _users_errstate.get(None) is not None


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """NaN and infinity are ordinary values to a fuzzer. This holds for one thread and one block."""
    token = _users_errstate.set(users_errstate())
    try:
        with (
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            np.errstate(all="ignore"),
            _kernels_interpreted(),
        ):
            yield
    finally:
        _users_errstate.reset(token)


def _kernels_interpreted() -> contextlib.AbstractContextManager[None]:
    """The CPU can compile no Pallas kernel, so there each runs in interpret mode."""
    if "jax.experimental.pallas" not in sys.modules or jax.default_backend() != "cpu":
        return contextlib.nullcontext()
    from jax.experimental.pallas import tpu

    return tpu.force_tpu_interpret_mode(True)  # type: ignore[arg-type]
