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


@pytest.mark.parametrize(
    "strategy", [strategies.guided(), strategies.tensorfuzz()], ids=["guided", "tensorfuzz"]
)
def test_a_step_lowers_for_accelerators_under_strict_promotion(strategy):
    fuzzer = jfuzz.Fuzzer(jnp.log, domain=domains.box(0, 9), strategy=strategy)
    leaves, structure = jax.tree.flatten(jax.eval_shape(fuzzer.init, 0, SEEDS))
    step = jax.jit(lambda leaves: jax.tree.leaves(fuzzer.step(structure.unflatten(leaves))[0]))
    with jax.numpy_rank_promotion("raise"):
        exported = jax.export.export(step, platforms=["cuda", "tpu"])(leaves)
    assert [(a.shape, a.dtype) for a in exported.out_avals] == [(a.shape, a.dtype) for a in leaves]


@pytest.mark.parametrize("strategy", [strategies.guided, strategies.tensorfuzz])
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
