"""All that jfuzz assumes of JAX's version and of the names inside JAX.

Nothing private is imported. The names are compared with those in jaxprs and tracebacks, and
`tests/test_internals.py` fails when JAX no longer has one of them.
"""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
import jaxlib.version
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jfuzz._core.types import Array

# Primitives that call an inner jaxpr, each with the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}

HIGH_LEVEL = "call_hi_primitive"  # From JAX 0.12: `custom_root`, `searchsorted`, `frexp` and more.
RULES = {"custom_jvp_call", "custom_vjp_call", HIGH_LEVEL}  # Calls with a derivative of their own.

# Modules, as tracebacks show them.
RANDOM = "jax._src.random"

SHARD_MAP = "jax._src.shard_map"
TRACEBACK_FILTER = "jax._src.traceback_util"
SPECIAL_FUNCTIONS = "jax._src.scipy"
COMPOSITE_FUNCTIONS = "jax._src.numpy", "jax._src.nn", SPECIAL_FUNCTIONS
VECTORIZE = "jax._src.numpy.vectorize"
ARRAY_METHODS = "jax._src.numpy.array_methods"
CALLBACK_LOGGERS = "jax._src.callback", "jax._src.debugging"

# Functions, as tracebacks show them.
POWER = "power"
REMAINDERS = {"remainder", "fmod"}
SEGMENT_UPDATE = "_segment_update"
DYNAMIC_SLICES = {"dynamic_slice", "dynamic_update_slice"}
# These drop or fill in what is out of bounds on purpose.
DROPPING = {
    *"nonzero _unique histogram histogramdd _repeat repeat compress place".split(),
    *"setdiff1d _intersect1d_size _setxor1d_size insert delete".split(),
}
# These compare integers only to wrap negative indices, or to give remainders their sign.
BOOKKEEPING = re.compile("index|indices|take|slice|remainder|floor_divide|divmod")

EXPONENT_BITS = 6  # All that `jnp.power` reads of an integer exponent.

# Older ones can wait for ever on a large batch of LAPACK calls: see `running/lapack.py`.
LAPACK_MAY_DEADLOCK = jaxlib.version.__version_info__ < (0, 12, 1)


def opened(closed: Any) -> Any:
    """Whether an inner jaxpr is open or closed depends on the version."""
    return getattr(closed, "jaxpr", closed)


def writes_outer_ref(jaxpr: Jaxpr) -> bool:
    """JAX doesn't export the classes of these effects."""
    return any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in jaxpr.effects)


def is_reshape(view: object) -> bool:
    """Of the ways to look at a Ref."""
    return type(view).__name__ == "ReshapeTransform"


def is_for_gpu(compiler_params: object) -> bool:
    """Of a Pallas kernel."""
    return bool(re.search("triton|mosaic_gpu", type(compiler_params).__module__))


def manual_axes(shard_map: JaxprEqn) -> Collection[Hashable]:
    params = shard_map.params
    return params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]


def users_callback(callback: object) -> object:
    """The user's own function, out of JAX's wrappers, partials and methods."""
    if getattr(callback, "__name__", "") == "_flat_callback":
        callback = inspect.getclosurevars(callback).nonlocals["callback"]  # type: ignore[arg-type]
    for wrapped in ("callback_func", "func", "__func__"):
        callback = getattr(callback, wrapped, callback)
    return callback


def definition_of(closed: Jaxpr | ClosedJaxpr) -> tuple[str, str]:
    """The name of the function that was traced, and unless it is JAX's own, its file and line."""
    name, _, place = str(opened(closed).debug_info.func_src_info).partition(" at ")
    return name, "" if "jax/_src/" in place.replace("\\", "/") else place


def own_lines() -> contextlib.AbstractContextManager[None]:
    """Inside it, operations get the lines that make them, and not one that JAX has set for all."""
    return source_info_util.user_context(())  # type: ignore[arg-type]


def _one_minus_square(x: Array) -> Array:
    return (1 + x) * (1 - x)


def _polynomial(x: Array, *coefficients: Array) -> Array:
    shape = lax.broadcast_shapes(x.shape, *(c.shape for c in coefficients))
    total = jax.numpy.broadcast_to(coefficients[-1], shape)
    for coefficient in coefficients[-2::-1]:
        total = lax.add(lax.mul(total, x), coefficient)
    return total


# Each is what JAX itself lowers the primitive to.
_FORMULAS: dict[str, Callable[..., Array]] = {
    "one_minus_square": _one_minus_square,
    "polynomial": _polynomial,
}
# Equinox's and Lineax's, which are lowered to their `impl`. Several of them reach across `vmap`, so
# as they are, they would let one lane decide for all, or refuse to be batched.
_IMPLEMENTED = frozenset(
    """unvmap_all unvmap_any unvmap_max select_if_vmap maybe_set nonbatchable nontraceable
    nondifferentiable_backward vprim linear_solve""".split()
)
# Under `vmap`, a collective over the mapped axis keeps its name, and gets that axis's number.
_COLLECTIVES = {"psum": lax.reduce_sum, "pmax": lax.reduce_max, "pmin": lax.reduce_min}
SPELLED = frozenset({*_FORMULAS, *_IMPLEMENTED, *_COLLECTIVES, HIGH_LEVEL})


def spelled(primitive: Any, params: dict[str, Any], avals: list[Any]) -> Any:
    """The jaxpr that a primitive in `SPELLED` is short for."""
    if formula := _FORMULAS.get(primitive.name):
        return jax.make_jaxpr(formula)(*avals)
    if reduce := _COLLECTIVES.get(primitive.name):
        return jax.make_jaxpr(lambda *args: [reduce(a, params["axes"]) for a in args])(*avals)
    expand = primitive.impl if primitive.name in _IMPLEMENTED else primitive.to_lojax
    return jax.make_jaxpr(lambda *args: expand(*args, **params))(*avals)
