"""Makes new operations seem to come from the line of an old one."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

import jax
from jax.extend import source_info_util

# Part of the key of JAX's cache of traces. A jitted function such as `jnp.where` would otherwise
# keep a borrowed line, and give it to every later caller.
_borrowed = jax.make_user_context()


@contextlib.contextmanager
def borrowing(traceback: Hashable, names: source_info_util.NameStack) -> Iterator[None]:
    with _borrowed(traceback), source_info_util.user_context(traceback, name_stack=names):
        yield
