import contextlib
import inspect
import os
import subprocess
import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from counting import compilations
from flax import nnx
from flax.training import train_state
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jfuzz
from jfuzz import domains, objectives, strategies, training
from jfuzz._results.result import Failures
from jfuzz.training import Monitor

QUICK = {"strategy": strategies.uniform(), "objective": objectives.non_finite(), "steps": 2}
MINIBATCH = {"x": domains.box(-4, 4), "y": domains.fixed(), "mask": domains.fixed()}


def batches(count, short_at=None):
    rng = np.random.default_rng(0)
    for step in range(count):
        x = np.float32(rng.uniform(-1, 1, (5 if step == short_at else 6, 3)))
        yield {"x": x, "y": x.sum(1), "mask": np.arange(len(x)) != step % 5}


def as_bytes(tree):
    plain = lambda a: jax.random.key_data(a) if jfuzz._core.types.is_key(a) else a
    return [np.asarray(plain(a)).tobytes() for a in jax.tree.leaves(tree)]


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x))
        return nn.Dense(1)(nn.Dropout(0.2, deterministic=False)(x))[:, 0]


class TrainState(train_state.TrainState):
    batch_stats: dict


def linen():
    def loss(state, batch):
        variables = {"params": state.params, "batch_stats": state.batch_stats}
        key = jax.random.fold_in(jax.random.key(0), state.step)
        y, changed = state.apply_fn(variables, batch["x"], rngs=key, mutable="batch_stats")
        return jnp.mean((y - batch["y"]) ** 2, where=batch["mask"]), changed

    def update(state, batch):
        grads, changed = jax.grad(lambda p: loss(state.replace(params=p), batch), has_aux=True)(
            state.params
        )
        return state.apply_gradients(grads=grads, **changed)

    net, adam, init = Net(), optax.adam(0.1), jax.jit(Net().init)
    variables = lambda: init(jax.random.key(0), np.ones((2, 3), np.float32))
    start = lambda: TrainState.create(apply_fn=net.apply, tx=adam, **variables())
    return start, jax.jit(update, donate_argnums=0), loss, lambda state: state


def flax_nnx():
    def loss(model, batch):
        y = model(batch["x"])[:, 0]
        return jnp.mean((y - batch["y"]) ** 2, where=batch["mask"]), {"predicted": y}

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(loss, has_aux=True)(model, batch)[0])

    def start():
        rngs = nnx.Rngs(0)
        layers = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Linear(3, 1, rngs=rngs))
        return model, nnx.Optimizer(model, adam, wrt=nnx.Param)

    adam = optax.adam(0.1)
    return start, lambda state, batch: step(*state, batch) or state, loss, lambda state: state[0]


@pytest.mark.parametrize("framework", [linen, flax_nnx])
def test_a_monitor_compiles_once_and_leaves_the_training_as_it_was(framework):
    start, update, loss, model_of = framework()

    def train(monitor):
        state, logged = start(), {}
        with compilations() as compiled:
            for step, batch in enumerate(batches(10, short_at=6)):
                if metrics := monitor(model_of(state), batch):
                    logged[step] = metrics, len(compiled)
                state = update(state, batch)
        return as_bytes(state), logged

    alone, _ = train(lambda model, batch: {})
    strategy = strategies.seed_noise()  # Guided rounds compile slowly; the doctest runs one.
    watched, logged = train(Monitor(loss, domain=MINIBATCH, strategy=strategy, every=3, steps=4))
    assert watched == alone
    assert list(logged) == [0, 3, 7, 9]
    assert logged[0][1] == logged[9][1] > 0
    metrics = logged[9][0]
    assert metrics["jfuzz/executions"] == 32 and metrics["jfuzz/findings"] == 0
    assert all(type(value) in (int, float) for value in metrics.values())


def masked_mean(weight, batch):
    total = jnp.sum(weight * batch["x"] * batch["mask"])
    return total / batch["mask"].sum(), jnp.sqrt(weight - weight)  # The aux has a NaN gradient.


def test_a_minibatch_fails_as_a_whole_and_its_line_is_named_once(caplog):
    domain = {"x": domains.fixed(), "mask": domains.box(0, 1), "key": domains.fixed()}
    monitor = Monitor(masked_mean, domain=domain, strategy=strategies.uniform(), every=1)
    batch = {"x": np.ones(3), "mask": np.array([True, False, True]), "key": jax.random.key(0)}
    first, second = (monitor(jnp.float32(w), batch, step=step) for w, step in ((1, 70), (2, 71)))
    assert [m["jfuzz/new_findings"] for m in (first, second)] == [1, 0]
    assert second["jfuzz/findings"] == 1 and second["jfuzz/failed_at_start"] == 0
    ((step, finding),) = monitor.sightings
    assert step == 70 and finding.site.line == inspect.getsourcelines(masked_mean)[1] + 2
    assert np.isnan(masked_mean(1.0, finding.input)[0]) and not finding.input["mask"].any()
    assert caplog.text.count("training step 70") == 1 and "step 71" not in caplog.text


def barrier(limit, batch):
    return jnp.log(limit - batch["x"].sum(1))


def test_failures_go_back_into_their_rows_and_rounds_repeat():
    domain = {"x": domains.ball(0.5), "row": domains.fixed()}
    options = {"domain": domain, "every": 1, "per_seed": 2, "batch_size": 64, **QUICK}
    room = lambda limit, batch: limit - batch["x"].sum(1)
    monitor = Monitor(
        room, batched=True, **options | {"objective": objectives.violates(lambda x, y: y)}
    )
    batch = {"x": jnp.array([[0.0, 0], [1, 1], [0, 1], [2, 0]]), "row": np.arange(4)}

    def harder(step):
        assert monitor(jnp.float32(2.1), batch, step)["jfuzz/failed_seeds"] == 0.5
        assert monitor.result.failures.seed_index.tolist() == [1, 1, 3, 3]
        return training.with_failures(batch, monitor.result.failures)

    mixed = harder(5)
    assert np.isnan(barrier(2.1, mixed)).tolist() == [False, True, False, True]
    assert mixed["row"].tolist() == [0, 1, 2, 3] and (mixed["x"][::2] == batch["x"][::2]).all()
    assert as_bytes(harder(6)) != as_bytes(mixed) == as_bytes(harder(5))
    with pytest.raises(jfuzz.InputError, match="don't fit"):
        training.with_failures({"x": np.zeros((1, 2)), "row": np.zeros(1)}, monitor.result.failures)
    nans = Monitor(barrier, batched=True, **options)
    assert nans(jnp.float32(2.1), batch, 5)["jfuzz/failed_seeds"] == 0.5
    assert as_bytes(training.with_failures(batch, nans.result.failures)) == as_bytes(batch)


def test_keys_go_back_too():
    keys = jax.random.split(jax.random.key(0), 3)
    mixed = training.with_failures(keys[:2], Failures(keys[2:], np.array([0]), np.array([True])))
    assert (mixed == keys[np.array([2, 1])]).all()


def test_a_bad_batch_or_spoilt_parameters_skip_a_round_but_a_bad_start_raises(caplog):
    monitor = Monitor(barrier, batched=True, domain=domains.box(0, 1), every=1, **QUICK)
    good, limit = {"x": np.zeros((2, 2))}, jnp.float32(9)
    with pytest.raises(jfuzz.InputError, match="outside the domain"):
        monitor(limit, {"x": good["x"] + 2})
    with pytest.raises(jfuzz.InputError, match="runs on the host"):
        jax.jit(monitor)(limit, good)
    calls = [(limit, 0), (limit, np.nan), (limit * np.nan, 0), (limit, 2), (limit, 0)]
    logged = [monitor(params, {"x": good["x"] + shift}) for params, shift in calls]
    assert [metrics["jfuzz/skipped"] for metrics in logged] == [0, 1, 1, 1, 0]
    assert "has NaN in 2 of 2 rows" in caplog.text and "already hold NaN" in caplog.text
    assert monitor.sightings == []


def test_a_shape_that_stays_is_compiled_for_after_a_wait(caplog):
    monitor = Monitor(barrier, batched=True, domain=domains.box(0, 1), every=4, **QUICK)
    sizes = [2] * 5 + [3] * 30
    rounds = [n for n, size in enumerate(sizes) if monitor(9.0, {"x": np.zeros((size, 2))})]
    assert rounds == [0, 4, 24, 28, 32] and caplog.text.count("compiles_again") == 1


def test_the_clock_holds_rounds_to_their_share(monkeypatch):
    now = [0.0]

    def slow_seeds(batch):
        now[0] += 2.0
        return batch

    monitor = Monitor(barrier, batched=True, domain=domains.box(0, 1), seeds=slow_seeds, **QUICK)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    spent = 0
    for _ in range(1000):
        spent += monitor(9.0, {"x": np.zeros((2, 2))}).get("jfuzz/seconds", 0)
        now[0] += 1.0
    assert spent == pytest.approx(30, abs=2)


def on_four_devices():
    """Data-parallel on automatic axes, then with sharded parameters on explicit ones."""
    loss = lambda w, batch: jnp.log(4 - batch["x"] @ w).mean()
    for kind, spec in ((AxisType.Auto, None), (AxisType.Explicit, P(None, "model"))):
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
        w = jnp.full((3, 2), 0.5)
        w = jax.device_put(w, NamedSharding(mesh, spec)) if spec else w
        batch = {"x": jax.device_put(np.ones((4, 3), np.float32), NamedSharding(mesh, P("data")))}
        monitor = Monitor(loss, domain=domains.box(0, 2), every=1, **QUICK)
        update = jax.jit(lambda w, batch: w + 0 * batch["x"].sum() + 0.25)
        with jax.set_mesh(mesh) if spec else contextlib.nullcontext():
            for _ in range(3):
                monitor(w, batch)
                w = update(w, batch)
        ((step, finding),) = monitor.sightings
        assert step > 0 and np.max(finding.input["x"].sum(1)) * (0.5 + step / 4) >= 3.999


@pytest.mark.slow
def test_sharded_training_compiles_once():
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "compiles_again" not in done.stderr and "skipped" not in done.stderr


if __name__ == "__main__":
    on_four_devices()
