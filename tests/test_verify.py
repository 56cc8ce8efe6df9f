"""`jfuzz.verify` as users call it."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jfuzz
from jfuzz import domains, objectives
from jfuzz._bounds import clock, finiteness
from jfuzz._bounds.grid import Grid
from jfuzz._bounds.reals import crown
from jfuzz._verify import verification
from jfuzz.domains import _intervals as intervals

SEEDS = np.float32([[1, 2, 3], [0, 1, 0]])
POSITIVE = objectives.violates(lambda x, y: y)


@pytest.fixture
def no_fuzzer(monkeypatch):
    """It would hide a false proof behind its own finding."""
    monkeypatch.setattr(verification._Attempt, "_fuzz", lambda *args: None)


@pytest.fixture
def no_corners(monkeypatch):
    """As `no_fuzzer`, for the points that are run before any proof."""
    monkeypatch.setattr(Grid, "corners", lambda *args: [])


def naive_softmax(x):
    powers = jnp.exp(x)
    return powers / powers.sum()


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(nn.Conv(2, (2, 2))((x - 0.5) / 0.25))
        x = nn.avg_pool(x + nn.relu(x), (2, 2), (2, 2))
        return nn.softmax(nn.Dense(2)(x.reshape(len(x), -1)))


@pytest.mark.slow
def test_a_linen_convolution_on_masked_pixels_agrees_with_brute_force(no_fuzzer):
    rng, model = np.random.default_rng(1), Residual()
    images = np.float32(rng.random((12, 4, 4, 1)))
    like = jax.eval_shape(model.init, jax.random.key(0), images)
    params = jax.tree.map(lambda a: np.float32(rng.normal(size=a.shape)), like)
    params["batch_stats"] = jax.tree.map(np.abs, params["batch_stats"])
    mask = (np.arange(16) % 6 == 0).reshape(4, 4, 1)
    domain = domains.masked(domains.ball(1, step=0.25), mask)
    options = {"params": params, "batched": True, "objective": objectives.label_changes()}
    proof = jfuzz.verify(model.apply, images, domain=domain, **options)

    noise = np.zeros((9**3, 4, 4, 1), np.float32)
    noise[:, mask] = np.indices((9, 9, 9)).reshape(3, -1).T / 4 - 1
    scores = jax.jit(model.apply)(params, (images[:, None] + noise).reshape(-1, 4, 4, 1))
    flips = np.ptp(np.argmax(scores, 1).reshape(12, -1), 1) > 0
    assert 0 < flips.sum() < 12
    assert proof.statuses == ["refuted" if flip else "proved" for flip in flips]
    assert [finding.seed_index for finding in proof.findings] == np.flatnonzero(flips).tolist()
    assert (proof.status, proof.arithmetic) == ("refuted", "real")
    assert jnp.zeros(1).dtype == np.float32


def test_an_nnx_model_on_a_table_agrees_with_the_exact_reach_of_a_linear_layer():
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0), kernel_init=nnx.initializers.ones)
    table = pd.DataFrame({"<b>": [1.0, 2.0], "weight": [3.9, 3.1]})  # Reaches of 0.49 and 0.51.
    objective = [objectives.output_changes(atol=0.5, rtol=0), objectives.non_finite()]
    proof = jfuzz.verify(
        nnx.Linear.__call__, table, params=model, objective=objective, domain=domains.relative(0.1)
    )
    assert (proof.statuses, proof.reasons) == (["proved", "refuted"], ["", ""])
    (finding,) = proof.findings
    assert abs(float(finding.input.sum()) - 5.1) > 0.5
    assert (np.abs(np.float64(finding.input) / np.float32([2, 3.1]) - 1) <= 0.1).all()
    assert "x['weight']" in str(proof) and "1 proved, 1 refuted" in str(proof)
    assert "&lt;b&gt;" in proof._repr_html_()
    with pytest.raises(TypeError, match="no bool"):
        bool(proof)


def test_integer_bool_and_key_leaves(no_fuzzer):
    def fn(x):
        return x["limit"] - jnp.where(x["on"], x["n"], 2 * x["n"]) + jax.random.uniform(x["key"])

    key = jax.random.split(jax.random.key(0))
    seeds = {"limit": np.float32([18, 17]), "n": np.int32([0, 0]), "on": np.ones(2, bool)}
    domain = {"limit": domains.fixed(), "n": domains.box(0, 9), "on": domains.box(False, True)}
    proof = jfuzz.verify(
        fn, seeds | {"key": key}, objective=POSITIVE, domain=domain | {"key": domains.fixed()}
    )
    assert proof.statuses == ["proved", "refuted"]
    assert (proof.findings[0].input["n"], proof.findings[0].input["on"]) == (9, False)


def test_finiteness_is_proved_in_the_functions_own_floats():
    both = [objectives.non_finite(), objectives.non_finite_grad()]
    proof = jfuzz.verify(jax.nn.log_softmax, SEEDS, objective=both, domain=domains.box(-1e4, 1e4))
    assert (proof.status, proof.arithmetic) == ("proved", "float32")


def test_intervals_name_the_line_that_they_cannot_clear(no_fuzzer, no_corners):
    options = {"objective": objectives.non_finite(), "domain": domains.box(0, 12)}
    assert jfuzz.verify(naive_softmax, SEEDS, **options).status == "proved"
    proof = jfuzz.verify(naive_softmax, np.float16(SEEDS), **options)
    line = naive_softmax.__code__.co_firstlineno + 1
    assert (proof.status, proof.arithmetic) == ("unknown", "float16, float32")
    assert f"test_verify.py:{line}" in proof.reasons[1]


def test_the_fuzzer_refutes_every_seed_that_shares_the_box():
    options = {"objective": objectives.non_finite(), "domain": domains.box(0, 100)}
    proof = jfuzz.verify(naive_softmax, SEEDS, **options)
    assert proof.statuses == ["refuted", "refuted"]
    for number, finding in enumerate(proof.findings):
        assert finding.seed_index == number and finding.site.primitive == "exp"
        assert np.isnan(jax.jit(naive_softmax)(finding.input)).any()


def test_a_seed_that_fails_as_given_is_refuted_with_its_line(no_fuzzer):
    options = {"objective": objectives.non_finite(), "domain": domains.ball(1)}
    proof = jfuzz.verify(naive_softmax, SEEDS * np.float32([[1], [100]]), **options)
    assert proof.statuses == ["proved", "refuted"]
    assert proof.findings[0].site.primitive == "exp"


def parting(pair):
    """Its two halves are one value at first, and then have opposite signs."""
    return jnp.sqrt(pair[0] * pair[1]) / 2, -pair[1] / 2


NEVER_PROVED = {
    "a rounded bound": (lambda x: jnp.log(x - 0.7), 1, domains.box(0.7, 1), 0.7),
    "a rounded step": (lambda x: jnp.log(x - 0.7), 1, domains.box(0.7, 1, step=0.1), 0.7),
    "a rounded radius": (jnp.log, 0.1, domains.ball(0.1), 0),
    "a rounded fraction": (lambda x: jnp.log(x - 9), 10, domains.relative(0.1), 9),
    "a signed zero": (lambda x: jnp.log(1.0 - jnp.signbit(x * 0)), 1, domains.box(-1, 1), -1),
    "a while loop": (
        lambda x: jax.lax.while_loop(lambda pair: abs(pair[1]) > 0.2, parting, (x, x)),
        *(0, domains.box(-1, 1), 1),
    ),
    "a long scan": (
        lambda x: jax.lax.scan(lambda pair, _: (parting(pair), None), (x, x), length=400),
        *(0, domains.box(-1, 1), 1),
    ),
}


@pytest.mark.usefixtures("no_corners")
@pytest.mark.parametrize("fn, seed, domain, witness", NEVER_PROVED.values(), ids=NEVER_PROVED)
def test_what_has_a_witness_is_not_proved(fn, seed, domain, witness, no_fuzzer, monkeypatch):
    monkeypatch.setattr(finiteness, "_MOST_CUTS", 1)
    assert not np.isfinite(jax.tree.leaves(jax.jit(fn)(np.float32(witness)))).all()
    options = {"objective": objectives.non_finite(), "domain": domain}
    assert "can't rule out" in jfuzz.verify(fn, np.float32([seed]), **options).reasons[0]


@pytest.mark.parametrize(
    "seed, domain, floor, status",
    [
        (10, domains.relative(0.1), 9.0, "refuted"),
        (10, domains.relative(0.1), 8.99, "proved"),
        (1, domains.box(0.7, 1), 0.7, "unknown"),  # float32(0.7) is just outside.
    ],
)
def test_the_edge_of_a_domain_is_covered(seed, domain, floor, status, no_fuzzer):
    proof = jfuzz.verify(lambda x: x - floor, np.float32([seed]), objective=POSITIVE, domain=domain)
    assert proof.status == status


def test_a_search_that_is_cut_short_proves_nothing(no_fuzzer, monkeypatch):
    def no_time(*args):
        raise clock.OutOfTime

    monkeypatch.setattr(crown.Relaxation, "_narrow", no_time)
    options = {"objective": POSITIVE, "domain": domains.relative(0.1)}
    proof = jfuzz.verify(lambda x: x - 8.99, np.float32([10]), **options)
    assert (proof.status, proof.reasons) == ("unknown", ["the time ran out"])


def test_a_property_that_ignores_the_input(no_fuzzer):
    proof = jfuzz.verify(lambda x: jnp.ones(2), SEEDS, objective=POSITIVE, domain=domains.ball(1))
    assert proof.status == "proved"


class Doubled(intervals.Bounded):
    def decode(self, code, seed):
        return 2 * code


class Unheard(domains._base.Domain):
    def charts(self, like):
        return [Doubled(like, np.array(0), np.array(3))]


UNKNOWN = {
    "no bound rule for sort, at .*test_verify.py": dict(fn=lambda x: jnp.sort(x) + 1),
    "no bound rule for (complex|.* of complex64)": dict(fn=lambda x: jnp.abs(x + 1j)),
    "that also transposes": dict(
        fn=lambda x: jax.lax.broadcast_in_dim(jnp.stack([x, x]) + 1, (3, 2), (1, 0))
    ),
    "no bound rule for while": dict(
        fn=lambda x: 1 + jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x)
    ),
    "not made of boxes": dict(domain=domains.custom(lambda x: x)),
    "the domain is not": dict(domain=domains.custom(jnp.abs, within=domains.box(0, 3))),
    "proofs take box": dict(domain=domains.masked(Unheard(), True)),
    "can be refuted, but not proved": dict(objective=objectives.runtime_error()),
    "the time ran out": dict(max_seconds=1e-9),
}


@pytest.mark.parametrize("reason", UNKNOWN)
def test_what_cannot_be_decided_is_unknown_with_its_reason(reason, no_fuzzer):
    given = dict(fn=lambda x: x + 1, seeds=SEEDS, objective=POSITIVE, domain=domains.box(0, 3))
    proof = jfuzz.verify(**given | UNKNOWN[reason])
    assert proof.statuses == ["unknown"] * 2 and not proof.findings
    assert all(re.search(reason, text) for text in proof.reasons)


BAD = {
    "no default objective": dict(objective=None),
    "is not an objective": dict(objective=lambda x, y: y),
    "is not a domain": dict(domain=(0, 1)),
    "outside the domain": dict(domain=domains.box(0, 1)),
    "max_seconds must be a positive number": dict(max_seconds=0),
    "argmax of a single score": dict(fn=lambda x: x[:1], objective=objectives.label_changes()),
    "can't be traced": dict(fn=lambda x: x if x[0] > 0 else -x),
    "The objective violates can't be traced": dict(
        objective=objectives.violates(lambda x, y: 0 < y[0] < 1)
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    given = dict(fn=jnp.exp, seeds=SEEDS, objective=POSITIVE, domain=domains.box(0, 3))
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.verify(**given | BAD[message])
