import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfuzz
from jfuzz import domains, strategies

SEEDS = np.zeros((4, 6), np.float32)


def model(limit, x):
    return jnp.log(limit - x.sum())


def test_steps_run_inside_a_program_compile_once_and_repeat():
    fuzzer, traces = jfuzz.Fuzzer(model, domain=domains.ball(1.0)), []

    @jax.jit
    def search(key, seeds, limit):
        traces.append(1)
        state = fuzzer.init(key, seeds, limit)
        return lax.scan(lambda state, _: fuzzer.step(state, limit), state, length=20)

    def found(key, limit):
        state, info = search(jax.random.key(key), SEEDS, jnp.float32(limit))
        assert fuzzer.metrics(state)["failures"] == info.failed.sum()
        return fuzzer.result(state, jnp.float32(limit)).failures.inputs.tolist()

    assert found(0, 5.5) == found(0, 5.5) != found(1, 5.5)
    assert min(map(sum, found(0, 5.5))) >= 5.5 and found(0, 6.5) == []
    assert len(traces) == 1


def test_refresh_follows_the_parameters():
    fuzzer = jfuzz.Fuzzer(model, domain=domains.box(-1, 1), strategy=strategies.tensorfuzz())
    low, high = jnp.float32(0.5), jnp.float32(9)
    state, _ = fuzzer.step(fuzzer.init(0, SEEDS, low), low)
    assert fuzzer.metrics(state)["suspects"] == 1
    state = fuzzer.refresh(state, high)
    assert fuzzer.metrics(state)["suspects"] == 0
    stored = np.asarray(state.corpus.points.code.floats[: state.corpus.size])
    np.testing.assert_allclose(
        state.corpus.coverage[: len(stored), 0], np.log(9 - stored.sum(1)), 1e-6
    )


@pytest.mark.parametrize("strategy", [strategies.guided, strategies.tensorfuzz])
@pytest.mark.slow
def test_temporary_memory_does_not_grow_with_the_corpus(strategy):
    def temporary_bytes(capacity):
        fuzzer = jfuzz.Fuzzer(
            lambda x: jnp.log(x[:9]),
            domain=domains.box(0, 9),
            strategy=strategy(corpus_size=capacity),
        )
        state = jax.eval_shape(fuzzer.init, 0, np.ones((2, 256), np.float32))
        step = jax.jit(fuzzer.step, donate_argnums=0).lower(state)
        return (
            step.compile({"xla_backend_optimization_level": 0}).memory_analysis().temp_size_in_bytes
        )

    assert temporary_bytes(65_536) < 1.05 * temporary_bytes(2048)


def test_double_precision_is_kept():
    with jax.enable_x64(True):
        seeds = {"x": np.ones((1, 2)), "n": np.full(1, 2**40)}
        fn = lambda s: jnp.log(1 + 1e-10 - s["x"][0] + (s["n"] != 2**40 + 1))
        result = jfuzz.run(
            fn, seeds, domain={"x": domains.ball(2e-10), "n": domains.ball(5)}, max_findings=1
        )
        found = result.findings[0].input
        assert found["x"].dtype == np.float64 and found["n"] == 2**40 + 1
        assert 1e-10 <= found["x"][0] - 1 <= 2e-10


@pytest.mark.slow
def test_a_fuzzer_in_a_jitted_training_step_changes_nothing_and_resumes_from_orbax(tmp_path):
    checkpoints = pytest.importorskip("orbax.checkpoint")
    domain = {"x": domains.ball(0.5), "key": domains.fixed()}
    loss = lambda limit, example: model(limit, example["x"])
    fuzzer, traces = jfuzz.Fuzzer(loss, domain=domain, batch_size=16), []
    seeds = {"x": SEEDS, "key": jax.random.split(jax.random.key(0), 4)}

    def update(limit):
        return limit - 0.3 * jax.grad(loss)(limit, {"x": SEEDS[0]})

    @jax.jit
    def train(carry, steps):
        def train_step(carry, step):
            limit, state = update(carry["limit"]), carry["fuzzer"]

            def fuzz():
                one = lambda state, _: fuzzer.step(state, limit)
                return lax.scan(one, fuzzer.refresh(state, limit), length=8)[0]

            state = lax.cond(step % 5 == 4, fuzz, lambda: state)
            return {"limit": limit, "fuzzer": state}, fuzzer.metrics(state)

        traces.append(1)
        return lax.scan(train_step, carry, steps)

    first = {"limit": jnp.float32(4), "fuzzer": fuzzer.init(0, seeds, jnp.float32(4))}
    half, early = train(first, np.arange(10))
    with checkpoints.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "half", half)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "half", first)
    (last, late), (resumed, _) = (train(c, np.arange(10, 20)) for c in (half, restored))

    assert len(traces) == 1
    assert jax.tree.all(jax.tree.map(lambda a, b: ((a == b) | (a != a)).all(), last, resumed))
    assert last["limit"] == lax.fori_loop(0, 20, lambda _, limit: update(limit), first["limit"])
    assert early["failures"][-1] == 0 < late["failures"][-1] and late["steps"][-1] == 32
    inputs, found = jax.jit(fuzzer.suspects)(resumed["fuzzer"])
    assert found.any() and (found == (inputs["x"].sum(1) >= last["limit"])).all()


@pytest.mark.parametrize("strategy", [strategies.guided, strategies.tensorfuzz, strategies.uniform])
def test_a_state_has_no_empty_leaf_which_orbax_would_refuse(strategy):
    fuzzer = jfuzz.Fuzzer(lambda n: n * 0.5, domain=domains.box(0, 9), strategy=strategy())
    state = jax.eval_shape(fuzzer.init, 0, np.ones((1, 2), np.int32))
    assert all(leaf.size for leaf in jax.tree.leaves(state))


def test_params_that_move_are_refused_with_a_way_out():
    with pytest.raises(jfuzz.InputError, match="jfuzz.run for params_domain"):
        jfuzz.Fuzzer(model, params_domain=domains.ball(0.1))
