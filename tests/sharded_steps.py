"""NNX train steps on four devices, against one. `test_mesh.py` runs it with so many."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jfuzz
from jfuzz import domains

rng = np.random.default_rng(0)
SEEDS = {"x": np.float32(rng.normal(size=(2, 8, 4))), "weight": np.ones((2, 8), np.float32)}
DOMAIN = {"x": domains.box(-4, 4), "weight": domains.box(0.1, 1)}
WEIGHTS = {
    "data": (P(), P()),
    "fsdp": (P("d", None), P("d", None)),
    "tensor": (P(None, "d"), P("d", None)),
}


class Model(nnx.Module):
    def __init__(self):
        self.up = nnx.Linear(4, 16, use_bias=False, rngs=nnx.Rngs(0))
        self.down = nnx.Linear(16, 4, use_bias=False, rngs=nnx.Rngs(1))

    def __call__(self, x, out=None):
        h = jnp.tanh(jnp.dot(x, self.up.kernel[...], out_sharding=out and out[0]))
        return jnp.dot(h, self.down.kernel[...], out_sharding=out and out[1])


def mesh_of(kind):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


def placed(mesh, style):
    model = Model()
    for layer, spec in zip((model.up, model.down), WEIGHTS[style]):
        layer.kernel = nnx.Param(jax.device_put(layer.kernel[...], NamedSharding(mesh, spec)))
    rows = P() if style == "tensor" else P(None, "d")
    return model, jax.device_put(SEEDS, NamedSharding(mesh, rows))


def updated(model, loss, gradient):
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    optimizer.update(model, gradient)
    return model.up.kernel[...], model.down.kernel[...], loss


def step(model, batch, out=None):
    def loss_of(model):
        errors = jnp.square(model(batch["x"], out) - batch["x"]).sum(1)
        return (errors * batch["weight"]).sum() / batch["weight"].sum()

    return updated(model, *nnx.value_and_grad(loss_of)(model))


def compared(fn, model, seeds):
    options = {"domain": DOMAIN, "max_executions": 256}
    return jfuzz.compare(fn, step, seeds, params=model, **options)


@pytest.mark.parametrize("style", WEIGHTS)
def test_automatic_axes(style):
    assert compared(lambda *a: step(*a), *placed(mesh_of(AxisType.Auto), style)).status == "passed"


@pytest.mark.parametrize("style", WEIGHTS)
def test_explicit_axes(style):
    out = (P(None, "d"), P()) if style == "tensor" else (P("d"), P("d"))
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        result = compared(lambda model, batch: step(model, batch, out), *placed(mesh, style))
    assert result.status == "passed", result


def by_hand(mesh, slip):
    def loss_on_shard(up, down, batch):
        errors = jnp.square(jnp.tanh(batch["x"] @ up) @ down - batch["x"]).sum(1)
        total, count = (errors * batch["weight"]).sum(), batch["weight"].sum()
        if slip == "mean":
            return jax.lax.pmean(total / count, "d")  # mean
        total = jax.lax.psum(total, "d")
        return total / (count if slip == "psum" else jax.lax.psum(count, "d"))  # psum

    specs = {"in_specs": (P(), P(), P("d")), "out_specs": P(), "check_vma": slip != "psum"}
    sharded = jax.shard_map(loss_on_shard, mesh=mesh, **specs)

    def manual_step(model, batch):
        loss_of = lambda model: sharded(model.up.kernel[...], model.down.kernel[...], batch)
        return updated(model, *nnx.value_and_grad(loss_of)(model))

    return manual_step


@pytest.mark.parametrize("slip", [None, "psum", "mean"])
def test_shard_map(slip):
    mesh = mesh_of(AxisType.Auto)
    result = compared(by_hand(mesh, slip), *placed(mesh, "data"))
    if slip is None:
        assert result.status == "passed", result
    else:
        assert result.findings[0].site.source.endswith(f"# {slip}"), result


@pytest.mark.parametrize("slip", ["summed", "alone"])
def test_gradients_that_each_shard_takes(slip):
    def plain(w, x):
        return w - 0.1 * jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)

    def on_shard(w, x):
        gradient = jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)
        if slip == "summed":
            gradient = jax.lax.psum(gradient, "d")  # summed
        return w - 0.1 * gradient  # alone

    specs = {"in_specs": (P(), P("d")), "out_specs": P(), "check_vma": False}
    sharded = jax.shard_map(on_shard, mesh=mesh_of(AxisType.Auto), **specs)
    weights = Model().up.kernel[:, :3]
    site = jfuzz.compare(sharded, plain, SEEDS["x"], params=weights).findings[0].site
    assert site.source.endswith(f"# {slip}") and "mean" in site.remedy, site


def test_a_jitted_library_function_on_a_shard_has_the_users_line():
    def on_shard(x):
        return jnp.where(x > 0, x, 0.3)  # here

    sharded = jax.shard_map(
        on_shard, mesh=mesh_of(AxisType.Auto), in_specs=P("d"), out_specs=P("d")
    )
    site = jfuzz.compare(sharded, jax.nn.relu, SEEDS["x"]).findings[0].site
    assert site.source.endswith("# here"), site


def test_run_explain_and_replay_take_a_sharded_batch_on_the_default_mesh():
    def fn(w, x):
        return jnp.log(jax.sharding.reshard(jnp.dot(x, w, out_sharding=P("d")), P())).sum()

    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        w, x = jax.device_put(np.ones(3, np.float32), P()), np.ones((8, 3), np.float32)
        assert jfuzz.explain(fn, jax.device_put(x, P("d")), params=w).status == "passed"
        assert "log at" in str(jfuzz.explain(fn, jax.device_put(-x, P("d")), params=w))
        seeds = jax.device_put(x[None], P(None, "d"))
        result = jfuzz.run(fn, seeds, params=w, domain=domains.box(-1, 1), max_findings=1)
        assert "log at" in str(result) and jfuzz.replay(fn, result, params=w).findings


def test_a_fault_that_only_the_sharded_function_has_is_found():
    """Without its check, a `shard_map` may say that shards agree which don't."""
    mesh = mesh_of(AxisType.Auto)
    specs = {"in_specs": P("d"), "out_specs": P(), "check_vma": False}
    total = jax.shard_map(jnp.sum, mesh=mesh, **specs)
    finding = jfuzz.compare(total, jnp.sum, SEEDS["x"]).findings[0]
    assert finding.output == jax.jit(total)(finding.input) != finding.expected


def test_a_shift_that_leaves_one_shard_out():
    def body(x):
        left = jax.lax.ppermute(x[-1:], "d", [(0, 1), (1, 2), (2, 3)])
        return x - jnp.concatenate([left, x[:-1]])

    fn = jax.shard_map(body, mesh=mesh_of(AxisType.Auto), in_specs=P("d"), out_specs=P("d"))
    seeds, plain = SEEDS["x"][:, :, 0], lambda x: jnp.diff(x, prepend=0.0)
    assert jfuzz.compare(fn, plain, seeds, max_executions=64).status == "passed"


def test_a_bias_that_each_shard_adds_on_a_mesh_of_two_axes():
    def body(w, x):
        parts = jnp.tanh(x) @ w[0]
        biased = parts + w[1]
        return jax.lax.psum(biased, "model")

    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    specs = (P("model"), P()), P("data", "model")
    fn = jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=P("data"))
    w = np.float32(rng.normal(size=(4, 3))), np.float32(rng.normal(size=3))
    result = jfuzz.compare(fn, lambda w, x: jnp.tanh(x) @ w[0] + w[1], SEEDS["x"], params=w)
    assert "biased =" in result.findings[0].site.source


def test_a_kernel_on_each_shard():
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.exp(x_ref[...])

    def body(x):
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    specs = {"in_specs": P("d"), "out_specs": P("d"), "check_vma": False}
    fn = jax.shard_map(body, mesh=mesh_of(AxisType.Auto), **specs)
    assert jfuzz.compare(fn, jnp.exp, SEEDS["x"], max_executions=64).status == "passed"


def test_a_saved_finding_is_replayed_with_the_sharding_that_it_had(tmp_path):
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        fn = jax.shard_map(jnp.log, in_specs=P("d"), out_specs=P("d"))
        seeds = jax.device_put(SEEDS["weight"], P(None, "d"))
        jfuzz.run(fn, seeds, domain=domains.box(-1, 1), max_findings=1, save_to=tmp_path / "run")
        assert jfuzz.replay(fn, tmp_path / "run").findings[0].site.primitive == "log"
