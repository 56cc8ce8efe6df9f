import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jfuzz
from jfuzz import domains, objectives

rng = np.random.default_rng(0)


def test_a_rollout_computes_what_a_loop_does():
    def step(state, x):
        return {"n": state["n"] + 1, "h": 0.5 * state["h"] + x, "f": state["f"]}, state["f"](x)

    xs, first = np.float32([[1, 2], [3, 4], [5, 6]]), {"n": 0, "h": 0, "f": jnp.negative}
    for steps in (None, 2, 7):
        h = sum(0.5**age * xs[t % 3] for age, t in enumerate(reversed(range(steps or 3))))
        state, outputs = jfuzz.rollout(step, steps=steps)(first, xs)
        np.testing.assert_allclose(state["h"], h)
        np.testing.assert_array_equal(outputs, -xs[:steps])
        assert state["n"] == (steps or 3)


@pytest.mark.parametrize("steps", [None, 9])
def test_a_bad_value_is_kept_though_the_state_recovers(steps):
    fn = jfuzz.rollout(lambda state, x: (1 / x, jnp.log(x - 2)), steps=steps)
    state, outputs = fn(0.0, np.float32([4, 0, 3]))
    assert state == np.inf and np.isnan(outputs).tolist() == [False, True, False]


def test_memory_does_not_grow_with_the_steps():
    def bytes_for(steps):
        fn = jfuzz.rollout(lambda h, x: (jnp.tanh(h + x), h * x), steps=steps)
        use = jax.jit(fn).lower(jnp.ones(64), jnp.ones((4, 64))).compile().memory_analysis()
        return use.temp_size_in_bytes + use.output_size_in_bytes

    assert bytes_for(100_000) == bytes_for(10)


def filtered(variance, x):
    variance = variance + x
    return variance, jnp.sqrt(variance)


def test_the_step_is_named_and_the_sequence_is_shrunk():
    fn, seeds = jfuzz.rollout(filtered), rng.uniform(0, 0.2, (2, 30))
    result = jfuzz.run(fn, seeds, params=np.float32(2.5), domain=domains.box(-1, 1), max_findings=1)
    (finding,) = result.findings
    step = int(np.argmax(2.5 + np.cumsum(finding.input) < 0))
    assert finding.site.primitive == "sqrt" and finding.site.iteration == (step,)
    assert len(finding.input) == step + 1 <= 4 and np.abs(finding.input).max() <= 1
    assert jfuzz.replay(fn, result, params=np.float32(2.5)).findings[0].site.iteration == (step,)


def tank(level, inflow):
    return 0.5 * level + inflow


def test_a_property_must_hold_after_every_step():
    fn, below = jfuzz.rollout(tank), objectives.violates(lambda xs, level: level < 1.7)
    xs = np.float32([1, 1, 1, 0, 0, 0])
    (finding,) = jfuzz.explain(fn, xs, params=0.0, objective=below).findings
    assert finding.site.iteration == (2,) and finding.output < 1.7
    assert not jfuzz.explain(fn, xs * 0.9, params=0.0, objective=below).findings


@pytest.mark.slow
def test_verify_knows_of_every_step():
    def status(limit):
        below = objectives.violates(lambda xs, level: limit - level)
        domain = domains.box(np.zeros(4), np.float32([1, 1, 0.1, 0.1]))
        options = {"params": np.float32(0), "domain": domain, "max_seconds": 30}
        return jfuzz.verify(
            jfuzz.rollout(tank), np.zeros((1, 4)), objective=below, **options
        ).status

    assert status(1.4) == "refuted" and status(1.6) != "refuted"


@pytest.mark.slow
def test_a_scale_that_overflows_after_very_many_steps():
    def step(state, batch):
        gradient = jax.grad(lambda w: jnp.mean((batch @ w - 1) ** 2))(state["w"])
        is_due = state["count"] % 1000 == 999
        scale = jnp.where(is_due, 2 * state["scale"], state["scale"])
        return {"w": state["w"] - 0.1 * gradient, "scale": scale, "count": state["count"] + 1}

    first = {"w": jnp.zeros(3), "scale": jnp.float32(2**15), "count": 0}
    fn, seeds = jfuzz.rollout(step, steps=120_000), rng.uniform(-0.5, 0.5, (1, 1, 8, 3))
    site = jfuzz.run(fn, seeds, params=first, max_findings=1).findings[0].site
    assert '2 * state["scale"]' in site.source and site.iteration[0] == 113 * 1000 - 1


@pytest.mark.slow
def test_training_that_diverges():
    def train(state, batch):
        loss, gradient = jax.value_and_grad(lambda p: jnp.mean((batch @ p["w"] - 1) ** 2))(
            state.params
        )
        return state.apply_gradients(grads=gradient), loss

    state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(3)}, tx=optax.sgd(0.1, 0.5))
    fn, seeds = jfuzz.rollout(train, steps=60), rng.uniform(-1, 1, (2, 2, 4, 3))
    result = jfuzz.run(fn, seeds, params=state, domain=domains.box(-4, 4), max_findings=1)
    finding, losses = result.findings[0], []
    for step in range(finding.site.iteration[0] + 1):
        state, loss = jax.jit(train)(state, finding.input[step % len(finding.input)])
        losses.append(loss)
    assert np.isfinite(losses[:-1]).all() and not np.isfinite(losses[-1])


@pytest.mark.slow
def test_a_cache_that_wraps_too_soon_differs_from_the_whole_pass():
    def decode(state, token):
        cache = state["cache"].at[state["at"] % 3].set(token)
        return {"cache": cache, "at": state["at"] + 1}, cache.sum()

    whole = lambda state, tokens: (
        decoding(state, tokens)[0],
        jnp.convolve(tokens, jnp.ones(4))[:6],
    )
    decoding, first = jfuzz.rollout(decode), {"cache": jnp.zeros(4), "at": 0}
    objective = objectives.differs_from(whole)
    result = jfuzz.explain(decoding, np.arange(1.0, 7), params=first, objective=objective)
    assert result.findings[0].site.iteration[0] == 3


@pytest.mark.parametrize(
    "step, xs, message",
    [
        (lambda state, x: state + x, np.float32(1), r"x\[None, None\]"),
        (lambda state, x: state + x, np.ones((3, 4)), "shapes and dtypes of the later ones"),
        (lambda state, x: {"loss": x}, np.ones(3), "must return the next state"),
    ],
)
def test_a_step_that_cannot_repeat_is_refused(step, xs, message):
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.rollout(step)(jnp.zeros(1), xs)
