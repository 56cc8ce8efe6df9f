"""The function under test, behind one calling convention."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, InputError, PyTree
from jfuzz._frontends import arguments, solvers

CALLING_ADVICE = (
    "The call is fn(x), or fn(params, x) with params=. For several arguments, make the example a "
    "tuple of them all, or a dict whose keys are their names."
)
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _split(params: PyTree) -> tuple[Hashable, PyTree]:
    """An NNX graph and its state, or None and `params`. Flattening would copy shared variables."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return None, params

    def is_graph(node: object) -> bool:
        return isinstance(node, nnx.Object | nnx.Variable)

    has_graph = any(map(is_graph, jax.tree.leaves(params, is_leaf=is_graph)))
    return nnx.split([params]) if has_graph else (None, params)


def arrays_of(params: PyTree) -> list[Array]:
    """The leaves of `params` that are arguments of compiled code."""
    return [leaf for leaf in jax.tree.leaves(_split(params)[1]) if is_array(leaf)]


@dataclasses.dataclass(frozen=True)
class Target:
    """`target(arrays, x)` is the user's function on one example, for `arrays_of(params)`."""

    fn: Callable[..., Any]
    batched: bool
    structure: Any  # Of params; None if there are none.
    static_leaves: tuple[Any, ...]  # None where an array goes.
    graph: Hashable = None  # If params hold NNX objects, `structure` is that of their state.
    # The functions that were called so far, such as a reference, and how.
    _calls: dict[int, tuple[arguments.Function, arguments.Unpacking]] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    # By the class of the target and the id of its function: traces that are slow to repeat.
    _traces: dict[tuple[type, int], arguments.Function | None] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )

    @classmethod
    def of(cls, fn: Callable[..., Any], params: PyTree, batched: bool) -> Target:
        if not callable(fn):
            raise InputError(f"fn must be a function of one example, not a {type(fn).__name__}.")
        graph, state = _split(params)
        leaves, structure = jax.tree.flatten(state)
        static = tuple(None if is_array(leaf) else leaf for leaf in leaves)
        return cls(fn, batched, None if params is None else structure, static, graph)

    @property
    def name(self) -> str:
        fn = getattr(self.fn, "func", self.fn)
        return str(getattr(fn, "__name__", type(fn).__name__))

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for parameters that differ only in the values and shapes of their arrays."""
        return self.structure, self.graph, *((type(leaf), leaf) for leaf in self.static_leaves)

    def with_fn(self, fn: Callable[..., Any]) -> Target:
        """Another function, called in the same way."""
        return dataclasses.replace(self, fn=fn)

    def params(self, arrays: list[Any]) -> PyTree:
        rest = iter(arrays)
        leaves = [next(rest) if leaf is None else leaf for leaf in self.static_leaves]
        state = self.structure.unflatten(leaves)
        return state if self.graph is None else sys.modules["flax.nnx"].merge(self.graph, state)[0]

    def __call__(self, arrays: list[Any], x: PyTree) -> PyTree:
        if traced := self._traces.get((type(self), id(self.fn))):
            return traced(arrays, x)
        return self._call(arrays, x)

    def _call(self, arrays: list[Any], x: PyTree) -> PyTree:
        if not self.batched:
            return self.whole_batch(arrays, x)
        rows = self.whole_batch(arrays, jax.tree.map(lambda a: a[None], x))
        return jax.tree.map(self._only_row, rows)

    def whole_batch(self, arrays: list[Array], x: PyTree) -> PyTree:
        """The function as the user calls it: if it is `batched`, on any number of rows."""

        def first() -> tuple[PyTree, ...]:
            # Rebuilt inside the trace, so an NNX model may update its own copy of its state.
            return () if self.structure is None else (self.params(arrays),)

        if id(self.fn) not in self._calls:
            self._calls[id(self.fn)] = self.fn, arguments.unpacking_for(self.fn, first, x)
        y = self.unpacking_of(self.fn).call(first(), x, self.fn)
        # A returned Equinox model has functions, such as its activation, among its leaves.
        return jax.tree.map(lambda leaf: None if callable(leaf) else jnp.asarray(leaf), y)

    def unpacking_of(self, fn: object) -> arguments.Unpacking:
        """How this target, or one `with_fn`, has called `fn`."""
        return self._calls.get(id(fn), (fn, arguments.Unpacking()))[1]

    def _only_row(self, rows: jax.Array) -> jax.Array:
        if rows.shape[:1] != (1,):
            raise InputError(
                f"With batched=True, {self.name} must return one row per input row, but one row "
                f"gave an output of shape {rows.shape}. A scalar loss couples its rows, so there "
                "one example is a whole minibatch: drop batched=True and give seeds of shape "
                "[n, batch, ...]. Or return the loss of each row."
            )
        return rows[0]

    def output_shapes(self, arrays: list[Any], seeds: PyTree) -> PyTree:
        """Traces the function, and explains why if that fails."""
        like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), seeds)
        try:
            if type(self) is Target:
                y, self._traces[Target, id(self.fn)] = solvers.traced_once(self._call, arrays, like)
            else:
                y = jax.eval_shape(self, arrays, like)
        except InputError:
            raise
        except _NEEDS_VALUES as error:
            raise untraceable(self.name, error) from error
        except Exception as error:
            shapes = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", like)
            raise InputError(
                f"{self.name} raised {type(error).__name__} on one example, {shapes}: "
                f"{_first_line(error)}\n{self._likely_fix(error, arrays, seeds)}"
            ) from error
        if not jax.tree.leaves(y):
            raise InputError(f"{self.name} returns no arrays. Return the values to be checked.")
        return y

    def _likely_fix(self, error: Exception, arrays: list[Any], seeds: PyTree) -> str:
        if type(error).__name__ == "TraceContextError":
            return "Pass an NNX model that changes its state as params=model, not in a closure."
        if arguments.is_about_arguments(error):
            return CALLING_ADVICE
        if isinstance(seeds, list) and len({jax.tree.structure(item) for item in seeds}) == 1:
            return (
                "The seeds are a list, which is read as one pytree. If each item is an example, "
                "stack them with jax.tree.map(lambda *a: np.stack(a), *seeds)."
            )
        try:
            jax.eval_shape(self.whole_batch, arrays, seeds)
        except Exception:
            return "Check that it runs under jax.jit on seeds[0]."
        return (
            "It does accept the seeds whole. If they are one example, they lack a leading axis: "
            "pass seeds[None]. If the function takes a batch, pass batched=True."
        )


def untraceable(name: str, error: Exception) -> InputError:
    return InputError(
        f"{name} can't be traced by jax.jit: it uses Python control flow or NumPy on array values "
        f"({_first_line(error)}). Use jnp.where or lax.cond for `if`, jax.numpy for numpy, and "
        "jax.pure_callback for code that must stay outside JAX. Or search it as it is, without "
        "gradients: wrap the function in jfuzz.on_host(fn)."
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def named_arrays(params: PyTree) -> dict[str, Array]:
    """The arrays by their paths, which are the same once custom nodes have loaded as dicts."""
    leaves = jax.tree.leaves_with_path(params)
    return {_path_name(path): leaf for path, leaf in leaves if is_array(leaf)}


def with_arrays(params: PyTree, named: dict[str, Array]) -> PyTree:
    """`params` with the values of other `named_arrays`."""

    def replaced(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
        if not is_array(leaf):
            return leaf
        if getattr(array := named.get(_path_name(path)), "shape", None) != leaf.shape:
            raise InputError(
                f"The saved params have no array of shape {leaf.shape} for "
                f"params{jax.tree_util.keystr(path)}. Pass params= as for the run."
            )
        return array

    return jax.tree.map_with_path(replaced, params)


def _path_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
