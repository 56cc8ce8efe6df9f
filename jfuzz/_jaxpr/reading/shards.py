"""Drops sharding constraints, and runs each `shard_map` as a `vmap` over its shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jax.sharding import PartitionSpec

from jfuzz._core.sharding import gathered
from jfuzz._core.types import Array
from jfuzz._jaxpr import internals
from jfuzz._jaxpr.internals import opened
from jfuzz._jaxpr.reading import retracing
from jfuzz._jaxpr.reading.retracing import Stays

_ONLY_PLACE = {"sharding_constraint", "reshard", "pvary", "device_put"}
_PLACEMENTS = "sharding", "out_sharding"


def on_one_device(closed: Any, is_kernel: bool = False) -> Any:
    """A kernel from inside a `shard_map` places nothing, but its types name the mesh."""
    if not any(map(_has_mesh if is_kernel else _is_placed, retracing.equations(closed))):
        return closed
    avals = (var.aval for var in opened(closed).invars)
    like = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return jax.make_jaxpr(lambda *args: _run(closed, args))(*like)
    except (Stays, NotImplementedError):  # The latter from a collective that `vmap` lacks.
        return closed


def _run(closed: Any, args: Sequence[Array]) -> list[Array]:
    with jax.ensure_compile_time_eval():
        constants = gathered(list(getattr(closed, "consts", ())))
    return retracing.run(closed, args, _apply, constants)


def needs_its_mesh(closed: Any) -> bool:
    """Whether it says itself how its work is divided, and so leaves no axis for lanes."""
    return any(
        eqn.primitive.name in ("shard_map", "reshard") or eqn.params.get("out_sharding") is not None
        for eqn in retracing.equations(closed)
    )


def _is_placed(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "device_put":
        return any(isinstance(to, jax.sharding.Sharding) for to in eqn.params["devices"])
    if eqn.primitive.name in ("shard_map", *_ONLY_PLACE):
        return True
    return any(
        getattr(getattr(eqn.params.get(name), "mesh", None), "size", 0) for name in _PLACEMENTS
    )


def _apply(eqn: Any, args: list[Array]) -> Sequence[Array]:
    name, params = eqn.primitive.name, eqn.params
    # A literal's type names its mesh too.
    args = [
        np.asarray(a, jax.typeof(a).dtype) if isinstance(v, Literal) else a
        for a, v in zip(args, eqn.invars)
    ]
    if name in _ONLY_PLACE:
        return args
    if name == "shard_map":
        return _shard_map(eqn, args)
    if name == "psum_invariant":
        return lax.psum(args, params["axes"])
    if name == "all_gather_invariant":
        options = {"axis": params["all_gather_dimension"], "tiled": params["tiled"]}
        return lax.all_gather(args, params["axis_name"], **options)
    if name == "pallas_call":
        avals = (jax.core.ShapedArray(a.shape, a.dtype) for a in params["out_avals"])
        return retracing.bind(eqn, args, out_avals=tuple(avals))
    if name == "ppermute":
        return [_permuted(a, params["axis_name"], params["perm"]) for a in args]
    # A call that stays whole keeps its custom derivative.
    if retracing.has_body(eqn) and (_has_mesh(eqn) or any(map(_is_placed, _inner(eqn)))):

        def inside(*args: Array) -> list[Array]:
            return retracing.through(eqn, [*args], lambda body, a, _: (_run(body, a), None), None)[
                0
            ]

        # What a jitted function holds knows of the user's line only by way of the call.
        return (jax.jit(inside) if name == "jit" else inside)(*args)
    return retracing.bind(eqn, args, **{name: None for name in _PLACEMENTS if name in params})


def _permuted(a: Array, axes: tuple[str, ...], pairs: Sequence[tuple[int, int]]) -> Array:
    """`vmap` has only whole permutations. A shard that nothing is sent to gets zeros."""
    shards = lax.all_gather(a, axes)
    sources = np.full(len(shards), len(shards))
    for source, target in pairs:
        sources[target] = source
    padded = jnp.concatenate([shards, jnp.zeros_like(shards[:1])])
    return padded[sources][lax.axis_index(axes)]


def _inner(eqn: JaxprEqn) -> list[Any]:
    return [e for j in jaxprs_in_params(eqn.params) for e in retracing.equations(j)]


def _has_mesh(eqn: JaxprEqn) -> bool:
    shardings = (getattr(var.aval, "sharding", None) for var in (*eqn.invars, *eqn.outvars))
    return any(sharding is not None and sharding.mesh.size for sharding in shardings)


def _shard_map(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    """Each array gets a leading axis for each axis of the mesh."""
    params, manual = eqn.params, internals.manual_axes(eqn)
    sizes = {name: size for name, size in params["mesh"].shape.items() if name in manual}

    def names_in(spec: PartitionSpec, rank: int) -> list[list[Any]]:
        if spec.unreduced:
            raise Stays
        parts = [*spec, *[None] * rank][:rank]
        return [[n for n in (p if isinstance(p, tuple) else [p]) if n in sizes] for p in parts]

    def layout(names: list[list[Any]]) -> tuple[list[Any], list[int]]:
        """The labels of an array's axes once they are split, and the order with the mesh first."""
        labels = [label for axis, own in enumerate(names) for label in (*own, (axis,))]
        first = [name for name in sizes if name in labels]
        return labels, [labels.index(label) for label in (*first, *zip(range(len(names))))]

    def split(a: Array, spec: PartitionSpec) -> Array:
        labels, order = layout(names := names_in(spec, a.ndim))
        local = [n // math.prod(sizes[name] for name in own) for n, own in zip(a.shape, names)]
        a = a.reshape([sizes[x] if x in sizes else local[x[0]] for x in labels]).transpose(order)
        a = a.reshape([*(size if name in labels else 1 for name, size in sizes.items()), *local])
        return jnp.broadcast_to(a, (*sizes.values(), *local))

    def join(a: Array, spec: PartitionSpec) -> Array:
        local = a.shape[len(sizes) :]
        labels, order = layout(names := names_in(spec, len(local)))
        a = a[tuple(slice(None) if name in labels else 0 for name in sizes)]
        a = a.transpose([order.index(axis) for axis in range(len(order))])
        return a.reshape(
            [n * math.prod(sizes[name] for name in own) for n, own in zip(local, names)]
        )

    def body(*args: Array) -> list[Array]:
        return _run(params["jaxpr"], args)

    for name, size in reversed(sizes.items()):
        body = jax.vmap(body, axis_name=name, axis_size=size)
    shards = body(*map(split, map(jnp.asarray, args), params["in_specs"]))
    return [*map(join, shards, params["out_specs"])]
