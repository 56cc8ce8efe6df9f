import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jfuzz
from jfuzz import coverage, domains, schedules, strategies

RNG = np.random.default_rng(0)
W = [np.float32(RNG.normal(size=shape)) for shape in ((4, 12), (12, 9), (9, 3))]
W[0][:, 5] = -abs(W[0][:, 5])  # Dead for inputs that are positive.
TRAIN, TEST = np.float32(RNG.uniform(0.2, 0.8, (70, 4))), np.float32(RNG.uniform(0, 1, (20, 4)))


def network(x):
    return jnp.tanh(jax.nn.relu(x @ W[0]) @ W[1]) @ W[2]


def by_numpy(xs):
    first = np.maximum(xs @ W[0], 0)
    second = np.tanh(first @ W[1])
    return [first, second, second @ W[2]]


def neurons_reached(xs):
    scaled = [(a - a.min(1)[:, None]) / np.ptp(a, axis=1)[:, None] for a in by_numpy(xs)]
    return np.hstack(scaled) > 0.75


def test_every_criterion_agrees_with_numpy():
    profile = coverage.measure(network, TRAIN)
    assert list(profile.ranges) == ["layer_0", "layer_1", "output"]
    assert profile.dead_units["layer_0"].tolist() == [
        n for n in range(12) if not by_numpy(TRAIN)[0][:, n].any()
    ]
    train, test = np.hstack(by_numpy(TRAIN)), np.hstack(by_numpy(TEST))
    low, high = train.min(0), train.max(0)
    sections = np.minimum((test - low) / np.where(high > low, high - low, 1) * 10 // 1, 9)
    inside = (low <= test) & (test <= high)
    expected = {
        "neurons": neurons_reached(TEST).any(0).mean(),
        "top_k": sum(len(set(a.argmax(1))) for a in by_numpy(TEST)) / 24,
        "multisection": sum(len(set(s[i])) for s, i in zip(sections.T, inside.T)) / 240,
        "boundary": ((test < low).any(0).sum() + (test > high).any(0).sum()) / 48,
        "strong_activation": (test > high).any(0).mean(),
    }
    assert coverage.measure(network, TEST, profile=profile).shares == pytest.approx(expected)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(5, (3, 3), name="stem")(x))
        x = nn.relu(nn.Dense(7, name="<b>hidden")(x.mean((1, 2))))
        return nn.Dense(2)(x)


def test_linen_layers_have_their_names_and_channels_are_units():
    model, images = Convolutional(), np.float32(RNG.normal(size=(6, 4, 4, 1)))
    params = model.init(jax.random.key(0), images)
    report = coverage.measure(model.apply, images, params=params, batched=True)
    sizes = {name: len(low) for name, (low, _) in report.ranges.items()}
    assert sizes == {"stem": 5, "<b>hidden": 7, "output": 2}
    stem = nn.relu(nn.Conv(5, (3, 3)).apply({"params": params["params"]["stem"]}, images))
    np.testing.assert_allclose(report.ranges["stem"][1], stem.mean((1, 2)).max(0), 1e-2)
    assert "<b>hidden" in repr(report) and "&lt;b&gt;hidden" in report._repr_html_()


def test_nnx_layers_have_their_names():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.up, self.down = nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 2, rngs=rngs)

        def __call__(self, x):
            return self.down(nnx.gelu(self.up(x)))

    report = coverage.measure(lambda model, x: model(x), TEST, params=Model(nnx.Rngs(0)))
    assert list(report.ranges) == ["up", "output"]


def test_scanned_layers_are_apart_and_recurrent_steps_are_averaged():
    stack = np.float32(RNG.normal(size=(3, 4, 4)))

    def stacked(x):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)[0]

    def recurrent(x):
        return jax.lax.scan(lambda h, _: (jnp.tanh(h @ stack[0]), None), x, length=3)[0]

    for fn, units in ((stacked, 12), (recurrent, 4)):
        assert len(coverage.measure(fn, TEST).ranges["layer_0"][0]) == units


def test_only_the_users_own_untaken_branches_are_listed():
    def forks(x):
        both = jnp.where(x[0] > 0.5, x, -x)[jnp.int32(x[1] * 3)] + jax.nn.softplus(x)
        never_true = jnp.where(x[0] > 2, 0.0, both)
        return jax.lax.cond(x[2] >= 0, lambda: never_true, lambda: x)

    untaken = coverage.measure(forks, TEST).untaken_branches
    assert [(site.source.split()[0], branch) for site, branch in untaken] == [
        ("never_true", 1),
        ("return", 0),
    ]


def test_deephunter_keeps_only_mutants_that_reach_new_neurons():
    fuzzer = jfuzz.Fuzzer(
        network, domain=domains.box(-3, 3), strategy=strategies.deephunter(), batch_size=64
    )
    state = fuzzer.init(0, TEST[:1])
    for _ in range(30):
        state, _ = fuzzer.step(state)
    size = int(state.corpus.size)
    reached = neurons_reached(np.asarray(state.corpus.points.code.floats[:size]))
    assert (reached.any(0) == state.corpus.covered).all()
    assert reached.any(0).sum() > reached[0].sum() + 5
    steps = np.asarray(state.corpus.step[:size])
    for row in range(1, size):
        assert (reached[row] & ~reached[steps < steps[row]].any(0)).any()
    assert state.corpus.fuzzed[:size].sum() == 30 * 64


def test_seldom_fuzzed_entries_get_more_mutants():
    strategy = strategies.tensorfuzz(
        schedule=schedules.seldom_fuzzed(patience=100, least=0.1), threshold=1e9
    )
    fuzzer = jfuzz.Fuzzer(network, domain=domains.box(0, 1), strategy=strategy, batch_size=2000)
    state = fuzzer.init(0, TEST[:2])
    state = state._replace(corpus=state.corpus._replace(fuzzed=state.corpus.fuzzed.at[0].set(500)))
    share = np.mean(fuzzer.step(state)[0].lanes.ancestor == 1)
    assert share == pytest.approx(0.9 / 1.1 + 0.05, abs=0.03)


def test_chosen_layers_give_the_coverage_vector():
    strategy = strategies.tensorfuzz(coverage=coverage.layers(["layer_1"]))
    state = jfuzz.Fuzzer(network, strategy=strategy).init(0, TEST)
    np.testing.assert_allclose(state.corpus.coverage[:20], by_numpy(TEST)[1], atol=1e-2)
    with pytest.raises(jfuzz.InputError, match="Choose from.*layer_0"):
        jfuzz.run(network, TEST, strategy=strategies.deephunter(coverage=coverage.layers(["x"])))
    with pytest.raises(jfuzz.InputError, match="coverage.measure"):
        coverage.multisection(TRAIN)
