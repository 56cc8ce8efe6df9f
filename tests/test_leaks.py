import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfuzz
from jfuzz import domains, objectives

rng = np.random.default_rng(0)
SEQUENCES = np.float32(rng.normal(size=(2, 6, 3)))
TABLE = np.float32(rng.normal(size=(20, 3)))
WEIGHTS = np.float32(rng.normal(size=(2, 3, 3)))
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


def site_of(fn, x, objective, **options):
    findings = jfuzz.explain(fn, x, objective=objective, **options).findings
    return findings[0].site if findings else None


def scores(logits):
    own = logits[:, 0]
    loss = jax.nn.log_softmax(logits)[:, 0].mean()  # mixes
    return own + loss


def test_rows_that_share_a_mean_are_found_from_seeds_that_hide_it():
    copies = np.repeat(SEQUENCES[:, :1], 4, axis=1)
    result = jfuzz.run(scores, copies, objective=objectives.rows_mix(), max_findings=1)
    (finding,) = result.findings
    alone = [scores(row[None])[0] for row in finding.input]
    assert not np.allclose(scores(finding.input), alone, rtol=0, atol=1e-3)
    assert "# mixes" in finding.site.source and finding.site.primitive == "reduce_sum"
    assert "when only row" in str(result)
    assert jfuzz.replay(scores, result).findings and not jfuzz.replay(jnp.tanh, result).findings
    exec(finding.as_test(), exported := {})
    with pytest.raises(AssertionError, match="Not equal"):
        exported["test_scores_rows_mix"]()
    exported["fn"] = lambda logits: logits[:, 0]
    exported["test_scores_rows_mix"]()


def scaled_together(x):
    size = jnp.abs(x)
    scale = size.max()  # mixes
    return x / scale


def flattened_norm(x):
    flat = x.reshape(-1)
    mean = flat.mean()  # mixes
    return (flat - mean).reshape(x.shape)


def reshaped_for_transposed(x):
    columns = jnp.tanh(x).T
    rows = columns.reshape(x.shape)  # mixes
    return 2 * rows


def in_a_layer(x):
    def layer(h, w):
        h = jnp.tanh(h @ w)
        mean = h.mean(0)  # mixes
        return h - mean, None

    return lax.scan(layer, x, WEIGHTS)[0]


def rolled(x):
    ahead = jnp.roll(x, -1, 0)  # mixes
    return x + ahead


def attention(x, reach=0):
    logits = x @ x.T  # mixes
    visible = jnp.tri(len(x), k=reach, dtype=bool)
    return jax.nn.softmax(jnp.where(visible, logits, -jnp.inf)) @ x


def convolved(x, padding=(1, 1)):
    padded = jnp.pad(attention(x)[:, 0], padding)
    return jnp.convolve(padded, jnp.array([0.2, 0.5, 0.3]), "valid")  # mixes


def backward_sum(x):
    _, sums = lax.scan(lambda h, row: (h + row,) * 2, jnp.zeros(3), x, reverse=True)  # mixes
    return jnp.tanh(sums)


@pytest.mark.parametrize(
    "make, fn",
    [
        (objectives.rows_mix, scaled_together),
        slow(objectives.rows_mix, flattened_norm),
        slow(objectives.rows_mix, reshaped_for_transposed),
        slow(objectives.rows_mix, in_a_layer),
        (objectives.sees_future, rolled),
        slow(objectives.sees_future, lambda x: attention(x, reach=1)),
        slow(objectives.sees_future, convolved),
        slow(objectives.sees_future, backward_sum),
    ],
)
def test_the_operation_that_mixes_is_named(make, fn):
    assert "# mixes" in site_of(fn, SEQUENCES[0], make()).source


@pytest.mark.parametrize(
    "make, fn",
    [
        slow(objectives.rows_mix, lambda x: (jax.nn.softmax(x - x.max()), x.sum())),
        slow(objectives.sees_future, lambda x: convolved(x, (2, 0))),
    ],
)
def test_rounding_and_masked_values_are_no_leak(make, fn):
    result = jfuzz.run(fn, SEQUENCES, objective=make(), max_executions=2048)
    assert not result.findings and not result.warnings
    assert f"{make.__name__} fails" not in str(result)


@pytest.mark.slow
def test_a_leak_at_one_position_of_many_is_found():
    def fn(x):
        return jnp.cumsum(x, 1).at[:, 37].add(jnp.where(x[:, 38] > 0.9, 1, 0))

    seeds, objective = rng.uniform(0, 0.5, (2, 2, 64)), objectives.sees_future(axis=1)
    result = jfuzz.run(fn, seeds, objective=objective, domain=domains.box(0, 1), max_findings=1)
    assert result.findings[0].input[:, 37:39].max() > 0.9
    assert "positions 38 and later" in str(result)


@pytest.mark.slow
def test_batch_norm_mixes_rows_only_in_training():
    training, evaluating = (nn.BatchNorm(use_running_average=on) for on in (False, True))
    variables = training.init(jax.random.key(0), SEQUENCES[0])

    def site_in(model):
        fn = lambda variables, x: model.apply(variables, x, mutable="batch_stats")[0]
        return site_of(fn, SEQUENCES[0], objectives.rows_mix(), params=variables)

    assert site_in(training).primitive == "reduce_sum" and site_in(evaluating) is None


def pooled(tokens, mask_first=False):
    real = (tokens != 0)[:, None]
    h = jnp.asarray(TABLE)[tokens]
    h = h * real if mask_first else h
    sums = jnp.cumsum(h, 0)  # mixes
    return (sums * real).sum(0) / real.sum()


def test_padding_that_a_model_finds_by_its_value():
    padding = objectives.depends_on(lambda tokens: tokens == 0)
    left, right = np.int32([[0, 0, 4, 9, 7], [4, 9, 7, 0, 0]])
    assert "# mixes" in site_of(pooled, left, padding).source
    assert site_of(pooled, right, padding) is None
    assert site_of(lambda tokens: pooled(tokens, True), left, padding) is None


@pytest.mark.parametrize(
    "where", [lambda x: ~x["mask"], slow(lambda x: {"h": ~x["mask"]}), slow(lambda h, mask: ~mask)]
)
def test_padding_with_a_mask_beside_it(where):
    def fn(h, mask):
        centred = h - h.mean(0)  # mixes
        return (centred * mask[:, None]).sum(0)

    x, padding = {"h": SEQUENCES[0], "mask": np.arange(6) < 4}, objectives.depends_on(where)
    assert "# mixes" in site_of(fn, x, padding).source
    assert site_of(lambda h, mask: (h * mask[:, None]).sum(0), x, padding) is None


@pytest.mark.slow
def test_marks_that_are_never_set_test_nothing():
    never = objectives.depends_on(lambda x: x > 100)
    with pytest.warns(jfuzz.HealthWarning, match="tested_nothing"):
        jfuzz.run(jnp.sum, SEQUENCES, objective=never, max_executions=128)


@pytest.mark.parametrize(
    "objective, options, message",
    [
        (objectives.rows_mix(axis=1), {}, "needs an axis 1 of one size"),
        (objectives.rows_mix(), {"batched": True}, "Drop batched=True"),
        (objectives.depends_on(lambda x: x), {}, "must give bools"),
        (objectives.depends_on(lambda x: {"h": x > 0}), {}, r"marks x\['h'\]"),
    ],
)
def test_a_leak_that_makes_no_sense_is_refused(objective, options, message):
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.run(lambda x: x.sum(-1), SEQUENCES, objective=objective, **options)
