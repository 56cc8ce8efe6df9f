"""The function under test, behind one calling convention."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from jfuzz._core.sharding import UserLayout, gathered, without_mesh
from jfuzz._core.trees import plain_key
from jfuzz._core.types import Array, InputError, PyTree, first_line, is_float, shapes_of
from jfuzz._frontends import arguments

T = TypeVar("T")
ByPath = dict[jax.tree_util.KeyPath, Array]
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


def has_objects(tree: PyTree) -> bool:
    """Whether it holds NNX objects."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return False

    def is_graph(node: object) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    return any(map(is_graph, jax.tree.leaves(tree, is_leaf=is_graph)))


def _split(params: PyTree) -> tuple[Hashable, PyTree]:
    """An NNX graph and its state, or None and `params`. Flattening would copy shared variables."""
    return sys.modules["flax.nnx"].split([params]) if has_objects(params) else (None, params)


def require_arrays(output: PyTree, name: str = "The function") -> None:
    if not jax.tree.leaves(output):
        raise InputError(f"{name} returns no arrays. Return the values to be checked.")


def arrays_of(params: PyTree) -> list[Array]:
    """The leaves of `params` that are arguments of compiled code."""
    return [leaf for leaf in jax.tree.leaves(_split(params)[1]) if is_array(leaf)]


def _by_path(tree: PyTree) -> ByPath:
    return {path: leaf for path, leaf in jax.tree.leaves_with_path(tree) if is_array(leaf)}


@dataclasses.dataclass(eq=False)
class Target:
    """`target(arrays, x)` is the user's function on one example, for `arrays_of(params)`."""

    fn: Callable[..., Any]
    batched: bool
    structure: Any  # Of params; None if there are none.
    static_leaves: tuple[Any, ...]  # None where an array goes.
    graph: Hashable = None  # If params hold NNX objects, `structure` is that of their state.
    # The functions that were called so far, such as a reference, and how.
    _calls: dict[int, tuple[arguments.Function, arguments.Unpacking]] = dataclasses.field(
        default_factory=dict, repr=False
    )
    # By the id of a function: traces that are slow to repeat.
    _traces: dict[int, arguments.Function | None] = dataclasses.field(
        default_factory=dict, repr=False
    )

    layout: UserLayout | None = None
    is_reference: bool = False
    has_objects: bool = False  # Whether the example holds NNX objects.
    still_leaves: frozenset[int] = frozenset()  # Those of the example that the domain can't move.
    # By an objective's factory, the leaves of `(arrays, x)` that it took the gradient of.
    differentiated: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict, repr=False)
    _kept: dict[Hashable, object] = dataclasses.field(default_factory=dict, repr=False)
    _latest: list[PyTree] = dataclasses.field(default_factory=list, repr=False)

    @classmethod
    def of(
        cls, fn: Callable[..., Any], params: PyTree, batched: bool, layout: UserLayout | None = None
    ) -> Target:
        if not callable(fn):
            raise InputError(f"fn must be a function of one example, not a {type(fn).__name__}.")
        graph, state = _split(params)
        leaves, structure = jax.tree.flatten(state)
        static = tuple(None if is_array(leaf) else leaf for leaf in leaves)
        return cls(fn, batched, None if params is None else structure, static, graph, layout=layout)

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
        return dataclasses.replace(
            self, fn=fn, is_reference=self.is_reference or getattr(fn, "func", fn) is not self.fn
        )

    def _state(self, arrays: list[Array]) -> PyTree:
        rest = iter(arrays)
        leaves = [next(rest) if leaf is None else leaf for leaf in self.static_leaves]
        return self.structure.unflatten(leaves)

    def params(self, arrays: list[Any]) -> PyTree:
        state = self._state(arrays)
        return state if self.graph is None else sys.modules["flax.nnx"].merge(self.graph, state)[0]

    def __call__(self, arrays: list[Any], x: PyTree) -> PyTree:
        if traced := self._traces.get(id(self.fn)):
            return traced(arrays, x)
        return self._call(arrays, x)

    def _call(self, arrays: list[Any], x: PyTree) -> PyTree:
        return self._placed(self._one_example, arrays, x)

    def _placed(
        self, call: Callable[[list[Array], PyTree], T], arrays: list[Array], x: PyTree
    ) -> T:
        if self.layout is None or (
            self.is_reference and self.cached(Target._runs_unplaced, arrays, x)
        ):
            return call(arrays, x)
        return self.layout.call(call, arrays, x)

    def _runs_unplaced(self, arrays: list[Array], x: PyTree) -> bool:
        """A reference runs on one device, unless it is written for the mesh too."""
        try:
            jax.eval_shape(self._one_example, arrays, x)
        except (ValueError, RuntimeError):  # It names an axis. Any other cause shows on the mesh.
            return False
        return True

    def _one_example(self, arrays: list[Any], x: PyTree) -> PyTree:
        if not self.batched:
            return self.whole_batch(arrays, x)
        rows = self.whole_batch(arrays, jax.tree.map(lambda a: a[None], x))
        return jax.tree.map(self._only_row, rows)

    def whole_batch(self, arrays: list[Array], x: PyTree) -> PyTree:
        """The function as the user calls it: if it is `batched`, on any number of rows."""

        def first() -> tuple[PyTree, ...]:
            # Rebuilt inside the trace, so an NNX model may update its own copy of its state.
            self._latest[:] = () if self.structure is None else (self.params(arrays),)
            given = tuple(self._latest)
            return () if getattr(self.fn, "takes_no_params", False) else given

        if id(self.fn) not in self._calls:
            self._calls[id(self.fn)] = self.fn, arguments.unpacking_for(self.fn, first, x)
        y = self.unpacking_of(self.fn).call(first(), x, self.fn)
        # A returned Equinox model has functions, such as its activation, among its leaves.
        return jax.tree.map(lambda leaf: None if callable(leaf) else jnp.asarray(leaf), y)

    @property
    def may_write(self) -> bool:
        """Whether its arguments may hold NNX objects, which it can change and needn't return."""
        return self.graph is not None or self.has_objects

    def with_writes(self, arrays: list[Array], x: PyTree) -> tuple[PyTree, list[Array]]:
        """The output, and each array that the function replaced in its arguments."""
        return self._placed(self._with_writes, arrays, x)

    def _with_writes(self, arrays: list[Array], x: PyTree) -> tuple[PyTree, list[Array]]:
        y, before, after = self._before_and_after(arrays, x)
        given = {id(a) for a in before.values()}
        others = zip(before.items(), self.are_weights(arrays, x) if self.may_write else ())
        for (path, old), is_weight in others:
            if is_weight or path not in after or id(new := after[path]) in given:
                continue
            if is_float(old) and jax.typeof(new) == jax.typeof(old):
                # A running minimum starts at infinity, and the step didn't write what it left so.
                after[path] = jnp.where(new == old, 0, new)
        return y, [a for a in after.values() if id(a) not in given]

    def effects(self, arrays: list[Array], x: PyTree) -> PyTree:
        """All that it computes: the output, and any writes."""
        return self.with_writes(arrays, x) if self.may_write else self(arrays, x)

    def with_state(self, arrays: list[Array], x: PyTree) -> tuple[PyTree, list[Array]]:
        """The output, and each array that its arguments came with, as it leaves them."""
        return self._placed(self._with_state, arrays, x)

    def _with_state(self, arrays: list[Array], x: PyTree) -> tuple[PyTree, list[Array]]:
        y, before, after = self._before_and_after(arrays, x)
        return y, [after.get(path, old) for path, old in before.items()]

    def _before_and_after(self, arrays: list[Array], x: PyTree) -> tuple[PyTree, ByPath, ByPath]:
        """The output, and the arrays of its arguments. It may add some, as `sow` does."""
        x = jax.tree.map(lambda a: a, x)
        before = _by_path((None if self.structure is None else self._state(arrays), x))
        y = self._one_example(arrays, x)
        return y, before, _by_path((_split(self._latest.pop() if self._latest else None)[1], x))

    def are_weights(self, arrays: list[Array], x: PyTree) -> list[bool]:
        """For each array of its arguments, whether an `nnx.Param` holds it."""
        nnx = sys.modules["flax.nnx"]
        state = [None if self.structure is None else self._state(arrays), x]
        parts = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
        return [
            isinstance(part, nnx.Param)
            for part in parts
            for leaf in jax.tree.leaves(part)
            if is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
        ]

    def learn(self, x: PyTree, still_leaves: Iterable[int] | None = None) -> None:
        """Takes note of what its examples are like."""
        self.has_objects = has_objects(x)
        self.still_leaves = self.still_leaves if still_leaves is None else frozenset(still_leaves)

    def argument_names(self, x: PyTree) -> list[str]:
        """For each leaf of the example, its key in a dict, or else the parameter that gets it."""
        if isinstance(x, Mapping):
            return [str(plain_key(path[0])) for path, _ in jax.tree.leaves_with_path(x)]
        names = arguments.parameter_names(self.fn)
        ways = arguments.ways_to_call(self.fn, () if self.structure is None else (None,), x)
        items = x if isinstance(x, tuple) and ways and ways[0].example else (x,)
        names = [*getattr(x, "_fields", ())] or names[self.structure is not None :]
        items = x if hasattr(x, "_fields") else items
        named = zip([*names, *[""] * len(items)], items)
        return [name for name, item in named for _ in jax.tree.leaves(item)]

    def cached(
        self, make: Callable[[Target, list[Array], PyTree], T], arrays: list[Array], x: PyTree
    ) -> T:
        """`make(self, arrays, x)` on their shapes alone, for work that several traces need."""
        leaves, structure = jax.tree.flatten(like := shapes_of((arrays, x)))
        if (key := (make, id(self.fn), structure, *leaves)) not in self._kept:
            self._kept[key] = make(self, *like)
        return self._kept[key]  # type: ignore[return-value]

    def made_by(self, make: Callable[[Target, list[Array], PyTree], T]) -> list[T]:
        return [made for key, made in self._kept.items() if key[0] == make]  # type: ignore[index, misc]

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
            y, self._traces[id(self.fn)] = traced_once(self._call, arrays, like)
        except InputError:
            raise
        except _NEEDS_VALUES as error:
            raise untraceable(self.name, error) from error
        except Exception as error:
            shapes = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", like)
            raise InputError(
                f"{self.name} raised {type(error).__name__} on one example, {shapes}: "
                f"{first_line(error)}\n{self._likely_fix(error, arrays, seeds)}"
            ) from error
        if not self.may_write:
            require_arrays(y, self.name)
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
        f"({first_line(error)}). Use jnp.where or lax.cond for `if`, jax.numpy for numpy, and "
        "jax.pure_callback for code that must stay outside JAX. Or search it as it is, without "
        "gradients: wrap it in jfuzz.on_host()."
    )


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


def traced_once(
    fn: Callable[..., PyTree], *args: PyTree
) -> tuple[PyTree, Callable[..., PyTree] | None]:
    """The shapes of `fn(*args)`; and if it holds one of Equinox's slow solvers, a `fn` that reuses
    this trace.

    Any other function is traced anew by each pass, since some add names or marks as they do.
    """
    if "equinox" not in sys.modules:
        return jax.eval_shape(fn, *args), None
    jitted = jax.jit(lambda *args: fn(*args))
    traced = jitted.trace(*args)
    return jax.eval_shape(jitted, *args), jitted if _has_solver(traced.jaxpr, set()) else None


def _has_solver(closed: Jaxpr, seen: set[int]) -> bool:
    for eqn in getattr(closed, "jaxpr", closed).eqns:
        inner = [j for j in jaxprs_in_params(eqn.params) if id(j) not in seen]
        seen.update(map(id, inner))
        # Equinox's `while_loop` passes its condition through this.
        if eqn.primitive.name == "nonbatchable" or any(_has_solver(j, seen) for j in inner):
            return True
    return False


def unsharded(params: PyTree, layout: UserLayout | None) -> PyTree:
    """With a `layout` that can spread them again, the params on one device."""
    if layout is None or params is None:
        return params
    with without_mesh(layout):
        return Target.of(repr, params, False).params(gathered(arrays_of(params)))
