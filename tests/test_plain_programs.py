"""Refs and meshes are traced away, and the values stay."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfuzz
from jfuzz import domains, objectives
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.evaluator import evaluate

X = np.float32(np.random.default_rng(0).normal(size=(2, 4, 4)))


def indexed(x):
    ref, index = jax.new_ref(jnp.zeros((4, 4))), jnp.int32(x[0, 0] > 0)
    ref[...] = x
    ref[index, 1::2] += 5
    ref[np.array([0, 3]), np.array([2, 1])] = x[0, :2]
    jax.ref.addupdate(ref, (slice(1, 3), 0), x[1, :2])
    ref.at[2][jax.ds(index, 2)] = x[3, :2]
    return ref[:, np.array([3, 3])], jax.freeze(ref)


def in_control_flow(x):
    ref = jax.new_ref(x[0])

    def step(carry, row):
        ref[...] += row * carry
        return carry + 1, ref[0]

    def double(count):
        jax.jit(lambda r: jax.ref.set(r, 1, 2 * r[1]))(ref)
        return count + 1

    rows = lax.scan(step, 1.0, x, reverse=True)[1]
    lax.cond(x[0, 0] > 0, lambda: jax.ref.set(ref, 2, 7.0), lambda: None)
    lax.while_loop(lambda count: (count < 3) & (ref[2] < 9), double, 0)
    return rows, ref[...]


@pytest.mark.parametrize("fn", [indexed, in_control_flow, lambda x: jax.jit(indexed)(-x)])
def test_refs_become_arrays_that_can_be_batched(fn):
    program, _ = trace(fn, X[0])
    assert not any(node.has_effects for node in program.walk())
    got = jax.jit(jax.vmap(lambda x: evaluate(program, [x])[0]))(X)
    for row, x in enumerate(X):
        for a, b in zip(got, jax.jit(fn)(x), strict=True):
            np.testing.assert_allclose(a[row], b, rtol=1e-5)


def test_a_ref_from_outside_is_read_but_not_written():
    ref = jax.new_ref(jnp.float32(3))
    assert evaluate(trace(lambda x: x * ref[...], 2.0)[0], [2.0])[0] == [6]
    with pytest.raises(jfuzz.InputError, match="Ref inside the function"):
        trace(lambda x: jax.ref.set(ref, ..., x), 2.0)


def narrow(x):
    ref = jax.new_ref(jnp.zeros(4))
    ref[...] = jnp.where(x.astype(jnp.uint4) < 3, x, 1).astype(jnp.float8_e4m3fn).astype(x.dtype)
    return jnp.log(jnp.round(3 * ref[...]).astype(jnp.int4).astype(x.dtype))


def test_int4_float8_and_a_ref_are_searched_and_proved():
    seeds = np.ones((1, 4), np.float32)
    result = jfuzz.run(
        narrow, seeds, domain=domains.box(-2, 2), max_executions=1024, max_findings=1
    )
    assert result.findings[0].site.line == narrow.__code__.co_firstlineno + 3
    with jax.debug_nans(True), jax.debug_infs(True), jax.numpy_dtype_promotion("strict"):
        proof = jfuzz.verify(
            narrow, seeds, objective=objectives.non_finite(), domain=domains.box(1, 1.5)
        )
    assert proof.status == "proved"


ON_FOUR_DEVICES = """
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
from jax import P, lax
import jfuzz
from jfuzz._jaxpr.running.evaluator import evaluate
from jfuzz._jaxpr.reading.tracing import trace

kinds = jax.sharding.AxisType
mesh, typed = (jax.make_mesh((2, 2), ("i", "j"), (k, k)) for k in (kinds.Auto, kinds.Explicit))

def body(a, b):
    moved = lax.ppermute(jnp.clip(a, 0, 20), "j", [(0, 1), (1, 0)]) + lax.axis_index("i")
    looped = lax.fori_loop(0, 2, lambda _, c: c.at[0].add(1.0), a)
    return moved, lax.psum(looped, "i") * b.sum(), lax.all_gather(a, "j", tiled=True)

def mapped(x):
    out = P(("j", "i")), P(None, "j"), P("i", "j")
    return jax.shard_map(body, mesh=mesh, in_specs=(P("i", "j"), P()), out_specs=out)(x, x[0])

def constrained(x):
    return jnp.log(lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P("i"))))

def explicit(x):
    return jax.nn.softmax(jax.reshard(x, jax.NamedSharding(typed, P("i"))))

x = np.arange(1, 17, dtype="float32").reshape(4, 4)
for fn in (mapped, jax.grad(lambda x: mapped(x)[1].sum()), constrained, explicit):
    program, _ = trace(fn, x)
    got = jax.jit(lambda x: evaluate(program, [x])[0])(x)
    given = jax.device_put(x, jax.NamedSharding(typed, P())) if fn is explicit else x
    for a, b in zip(got, jax.tree.leaves(jax.jit(fn)(given)), strict=True):
        assert len(a.devices()) == 1
        np.testing.assert_allclose(a, b, rtol=1e-5)

fn = jax.shard_map(lambda a: jnp.log(lax.psum(a, "i")), mesh=mesh, in_specs=P("i"), out_specs=P())
options = {"domain": jfuzz.domains.box(-2, 20), "max_findings": 1, "max_executions": 2048}
assert jfuzz.run(fn, x[None], **options).findings[0].site.primitive == "log"
"""


@pytest.mark.slow
def test_shard_map_and_constraints_run_on_one_device():
    subprocess.run([sys.executable, "-c", ON_FOUR_DEVICES], check=True)
