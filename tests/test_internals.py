"""Each of these fails when JAX changes something that `_jaxpr/internals.py` assumes."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jfuzz._jaxpr import internals
from jfuzz._jaxpr.reading.retracing import equations

X, INDEX = np.ones(3, np.float32), np.int32(1)


def traced(fn, *args):
    return list(equations(jax.make_jaxpr(fn)(*args)))


def functions_in(fn, *args):
    tracebacks = (eqn.source_info.traceback for eqn in traced(fn, *args))
    return {frame.function_name for frames in tracebacks if frames for frame in frames.frames}


def test_the_modules_exist():
    names = internals.RANDOM, internals.TRACEBACK_FILTER, internals.ARRAY_METHODS
    names += (internals.SHARD_MAP,)
    for name in (*names, *internals.COMPOSITE_FUNCTIONS, *internals.CALLBACK_LOGGERS):
        assert importlib.util.find_spec(name), name


@pytest.mark.parametrize("call", [jax.jit, jax.checkpoint])
def test_a_call_holds_its_jaxpr_where_it_is_sought(call):
    eqn = traced(call(lax.sin), X)[0]
    inner = internals.opened(eqn.params[internals.CALLS[eqn.primitive.name]])
    assert [e.primitive.name for e in inner.eqns] == ["sin"]


def test_custom_rules_are_known():
    ruled = jax.custom_vjp(lax.sin)
    ruled.defvjp(lambda x: (x, x), lambda x, g: (g,))
    for fn in (ruled, jax.nn.relu):
        assert traced(fn, X)[0].primitive.name in internals.RULES


@pytest.mark.parametrize(
    "names, fn",
    [
        ({internals.POWER}, lambda x, i: jnp.power(i, i)),
        (internals.REMAINDERS, lambda x, i: (i % i, jnp.fmod(i, i))),
        ({internals.SEGMENT_UPDATE}, lambda x, i: jax.ops.segment_sum(x, jnp.full(3, i), 2)),
        (
            internals.DYNAMIC_SLICES,
            lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (i,), (1,)), (i,)),
        ),
    ],
)
def test_the_functions_show_in_tracebacks(names, fn):
    assert names <= functions_in(fn, X, INDEX)


def test_an_integer_power_reads_so_many_bits():
    power = jax.jit(lambda n: jnp.power(np.int32(0), n))
    assert power(2**internals.EXPONENT_BITS - 1) == 0
    halvings = [e for e in traced(jnp.power, INDEX, INDEX) if e.primitive.name.startswith("shift")]
    assert len(halvings) == internals.EXPONENT_BITS


def test_a_callback_is_unwrapped():
    def mine(x):
        return x

    for call in (lambda x: jax.debug.callback(mine, x), lambda x: jax.pure_callback(mine, x, x)):
        assert internals.users_callback(traced(call, X)[0].params["callback"]) is mine


def test_writes_to_a_ref_are_recognised():
    ref = jax.new_ref(jnp.zeros(4))
    assert internals.writes_outer_ref(jax.make_jaxpr(lambda: ref.__setitem__(0, 1.0))().jaxpr)
    assert not internals.writes_outer_ref(jax.make_jaxpr(lambda: ref[0])().jaxpr)


def test_a_shard_map_names_its_axes_and_a_batched_collective_is_spelled():
    mesh, whole = jax.make_mesh((1,), ("d",)), jax.sharding.PartitionSpec()
    eqn = traced(jax.shard_map(lax.sin, mesh=mesh, in_specs=whole, out_specs=whole), X)[0]
    assert set(internals.manual_axes(eqn)) == {"d"}
    (eqn, *_) = traced(jax.vmap(lambda x: lax.pmax(x, "d"), axis_name="d", out_axes=None), X)
    spelled = internals.spelled(eqn.primitive, eqn.params, [eqn.invars[0].aval])
    assert [e.primitive.name for e in spelled.eqns] == ["reduce_max"]


def test_a_jaxpr_says_where_it_was_defined():
    def mine(x):
        return x

    name, place = internals.definition_of(jax.make_jaxpr(mine)(X))
    assert name == "mine" and __file__ in place
