"""Where the search's arrays live on a mesh. Without a mesh, every method does the plain thing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jfuzz._core.types import Array, InputError, PyTree, is_key, is_traced, take


@dataclasses.dataclass(frozen=True)
class Placement:
    """Lanes are divided over `axes` of `mesh`, into `shares`."""

    mesh: Any = None
    axes: tuple[str, ...] = ()

    @classmethod
    def of(cls, mesh: Any, arrays: list[Any]) -> Placement:
        """Lanes take the axes that the parameters leave free, or else all."""
        spread = [a.sharding for a in arrays if _is_spread(a)]
        mesh = spread[0].mesh if mesh is None and spread else mesh
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise InputError(
                f"mesh must be a jax.sharding.Mesh, not {mesh!r}. For all devices, pass "
                'jax.make_mesh((jax.device_count(),), ("lanes",)).'
            )
        sharded = [s for s in spread if not s.is_fully_replicated]
        if any(_automatic(s.mesh) != _automatic(mesh) for s in sharded):
            raise InputError(
                f"params are sharded on {sharded[0].mesh}, but mesh= is another one. Pass their "
                "mesh, or leave mesh= out."
            )
        taken = set(jax.tree.leaves([tuple(s.spec) for s in sharded]))
        free = tuple(axis for axis in mesh.axis_names if axis not in taken and mesh.shape[axis] > 1)
        return cls(_automatic(mesh), free or tuple(mesh.axis_names))

    @property
    def shares(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    def context(self) -> Any:
        """Replaces the caller's `jax.set_mesh`, whose explicit axes the engine can't type."""
        if jax.sharding.get_abstract_mesh().empty:
            return contextlib.nullcontext()
        if self.spans_processes:
            return jax.set_mesh(None)
        return jax.set_mesh(self.mesh or _automatic(jax.sharding.get_mesh()))

    def _constrained(self, tree: PyTree, spec: P) -> PyTree:
        if self.mesh is None or not is_traced(tree):  # The host has no shares.
            return tree
        return lax.with_sharding_constraint(tree, NamedSharding(self.mesh, spec))

    def by_lane(self, tree: PyTree) -> PyTree:
        return self._constrained(tree, P(self.axes))

    def everywhere(self, tree: PyTree) -> PyTree:
        return self._constrained(tree, P())

    def by_row(self, tree: PyTree) -> PyTree:
        """Divides the leaves that have several rows, padded with copies of the last."""

        def divided(rows: Array) -> Array:
            if len(rows) == 1:
                return self.everywhere(rows)
            padding = np.full(-len(rows) % self.shares, len(rows) - 1, np.int32)
            return self.by_lane(jnp.concatenate([rows, rows[padding]]) if len(padding) else rows)

        return jax.tree.map(divided, tree)

    def _shared_out(self, rows: Array) -> Array:
        return rows.reshape(self.shares, len(rows) // self.shares, *rows.shape[1:])

    def take_nearby(self, lanes: PyTree, index: Array) -> PyTree:
        """For each lane, the one at `index` within its own share."""
        if self.mesh is None:
            return take(lanes, index)
        taken = jax.vmap(take)(*jax.tree.map(self._shared_out, (lanes, index)))
        return jax.tree.map(lambda a: a.reshape(len(index), *a.shape[2:]), taken)

    def pick(self, lanes: PyTree, index: Array) -> PyTree:
        """A few lanes for every device. Only they travel, and as bits, so -0.0 stays itself."""

        def picked(rows: Array) -> Array:
            bits = lax.bitcast_convert_type(rows, np.dtype(f"u{rows.dtype.itemsize}"))
            owner, place = jnp.divmod(index, len(rows) // self.shares)
            own = self.by_lane(self._shared_out(bits)[:, place])
            mine = jnp.expand_dims(owner, 0) == lax.broadcasted_iota(
                owner.dtype, own.shape[: owner.ndim + 1], 0
            )
            mine = jnp.expand_dims(mine, range(mine.ndim, own.ndim))
            summed = self.everywhere(jnp.where(mine, own, 0).sum(0, dtype=bits.dtype))
            return lax.bitcast_convert_type(summed, rows.dtype)

        return take(lanes, index) if self.mesh is None else jax.tree.map(picked, lanes)

    def put(self, tree: PyTree) -> PyTree:
        """On the mesh. An array that is sharded stays so, and the others go to every device."""
        if self.mesh is None:
            return jax.device_put(tree)

        def sharding(a: Any) -> NamedSharding:
            is_sharded = _is_spread(a) and not a.sharding.is_fully_replicated
            return NamedSharding(self.mesh, a.sharding.spec if is_sharded else P())

        return jax.tree.map(lambda a: put(a, sharding(a)), tree)

    def for_this_process(self, arrays: list[Any]) -> list[Any]:
        """Parameters that this process can use without the others, to examine a suspect."""
        if not self.spans_processes:
            return arrays
        local = _automatic(self.mesh.local_mesh)
        return [put(host_copy(a), NamedSharding(local, a.sharding.spec)) for a in arrays]


@dataclasses.dataclass(frozen=True)
class UserLayout:
    """How the user spreads a function's params and example over a mesh.

    jfuzz holds them on one device, and the function spreads them as it starts. So the compiled
    function is the sharded one, while a trace of it can drop every placement.
    """

    mesh: Mesh
    arrays: tuple[P, ...]
    example: tuple[P, ...]  # Empty if none of its leaves is spread.

    @classmethod
    def of(cls, arrays: list[Array], example: PyTree, is_stacked: bool) -> UserLayout | None:
        leaves = jax.tree.leaves(example)
        meshes = [a.sharding.mesh for a in (*arrays, *leaves) if _is_spread(a)]
        if not jax.sharding.get_abstract_mesh().empty:
            meshes.insert(0, jax.sharding.get_mesh())
        if not meshes or meshes[0].empty or meshes[0].is_multi_process:
            return None

        def specs(some: list[Array], start: int) -> tuple[P, ...]:
            return tuple(P(*a.sharding.spec[start:]) if _is_spread(a) else P() for a in some)

        return cls(
            meshes[0],
            specs(arrays, 0),
            specs(leaves, is_stacked) if any(map(_is_spread, leaves)) else (),
        )

    def spreading(self, specs: Sequence[Sequence[PyTree]]) -> UserLayout:
        """With the example spread as it was in an earlier search, if this mesh has those axes."""
        fits = {*jax.tree.leaves(specs)} <= {*self.mesh.axis_names}
        return dataclasses.replace(self, example=tuple(P(*a) for a in specs)) if fits else self

    def call(
        self, fn: Callable[[list[Array], PyTree], PyTree], arrays: list[Array], x: PyTree
    ) -> PyTree:
        def placed(tree: PyTree, specs: Sequence[P]) -> PyTree:
            leaves, structure = jax.tree.flatten(tree)
            pairs = zip(leaves, specs if len(specs) == len(leaves) else itertools.repeat(P()))
            return jax.tree.unflatten(
                structure, [jax.device_put(a, NamedSharding(self.mesh, spec)) for a, spec in pairs]
            )

        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return placed(fn(placed(arrays, self.arrays), placed(x, self.example)), ())


def without_mesh(layout: UserLayout | None) -> contextlib.AbstractContextManager[object]:
    """Only the user's function is to see the mesh of a `layout`."""
    return jax.set_mesh(None) if layout else contextlib.nullcontext()


def gathered(tree: PyTree) -> PyTree:
    """With each array that is spread over devices on the default one."""
    return jax.tree.map(lambda a: jax.device_put(host_view(a)) if _is_spread(a) else a, tree)


def _is_spread(a: Any) -> bool:
    if not isinstance(a, jax.Array) or is_traced(a):
        return False
    return isinstance(a.sharding, NamedSharding) and a.sharding.num_devices > 1


def _automatic(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def typed_mesh(arrays: list[Any]) -> Any:
    """The abstract mesh with explicit axes that the caller's arrays are typed on, or None."""
    on_devices = [jax.typeof(a).sharding.mesh for a in arrays if isinstance(a, jax.Array)]
    meshes = [*on_devices, jax.sharding.get_abstract_mesh()]
    return next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)


def tracing_on(typed: Any) -> Any:
    if typed is None:
        return contextlib.nullcontext()
    automatic = dict.fromkeys(typed.axis_names, AxisType.Auto)
    return jax.sharding.use_abstract_mesh(typed.update_axis_types(automatic))


def with_automatic_axes(fn: Any, typed: Any, out_specs: PyTree) -> Any:
    """`fn` for a caller on a `typed` mesh. Inside it, the compiler chooses the shardings."""
    if typed is None:
        return fn
    shardings = jax.tree.map(functools.partial(NamedSharding, typed), out_specs)
    return jax.sharding.auto_axes(fn, out_sharding=shardings)


def put(a: Any, sharding: Any) -> Array:
    """Across processes, each gives its own share of `a`, and nothing travels."""
    if getattr(a, "sharding", None) == sharding:
        return a
    if sharding.is_fully_addressable or not getattr(a, "is_fully_addressable", True):
        return jax.device_put(a, sharding)
    if is_key(a):
        words = put(np.asarray(jax.random.key_data(a)), sharding)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(a))
    return jax.make_array_from_callback(a.shape, sharding, np.asarray(a).__getitem__)


@functools.cache
def _gather(mesh: Mesh) -> Any:
    return jax.jit(lambda a: a, out_shardings=NamedSharding(mesh, P()))


def host_view(tree: PyTree) -> PyTree:
    """If an array is divided between processes, they must all ask for it together."""

    def view(a: Any) -> Any:
        if is_key(a):
            words = host_copy(jax.random.key_data(a))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(a))
        if isinstance(a, jax.Array) and not (a.is_fully_addressable or a.is_fully_replicated):
            a = _gather(a.sharding.mesh)(a)  # type: ignore[attr-defined]
        return np.asarray(a)

    return jax.tree.map(view, tree)


def host_copy(tree: PyTree) -> PyTree:
    """For keeping: a live view of a buffer would stop the next step from reusing it."""
    return jax.tree.map(lambda a: a if is_key(a) else a.copy(), host_view(tree))
