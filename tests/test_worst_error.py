"""`worst_error`, against NumPy in float64."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from jfuzz import domains, objectives
from jfuzz.references import in_dtype

slow = pytest.mark.slow


def gap_of_roots(x, xp=jnp):
    root = xp.sqrt(x + 1)
    return root - xp.sqrt(x)  # here


def errors(measure, y, truth):
    gap = np.abs(np.float64(y) - truth)
    units = {"absolute": 1, "relative": truth, "ulp": 2 ** (np.floor(np.log2(truth)) - 23)}
    return gap / units[measure]


@pytest.mark.parametrize(
    "measure", ["ulp", pytest.param("absolute", marks=slow), pytest.param("relative", marks=slow)]
)
def test_it_comes_close_to_brute_force(measure):
    xs = np.arange(*np.float32([100, 130]).view(np.int32), dtype=np.int32).view(np.float32)
    worst = errors(measure, jax.jit(gap_of_roots)(xs), gap_of_roots(np.float64(xs), np)).max()
    options = dict(domain=domains.box(100, 130), measure=measure, max_executions=20_000)
    (finding,) = jfuzz.worst_error(gap_of_roots, xs[:2], **options).findings
    truth = gap_of_roots(np.float64(finding.input), np)
    assert finding.expected == truth and finding.expected.dtype == np.float64
    assert finding.error == errors(measure, jax.jit(gap_of_roots)(finding.input), truth)
    assert finding.error >= 0.9 * worst and type(finding.error) is float
    assert finding.site.primitive == "sub" and finding.site.source.endswith("# here")
    assert f"{finding.error:.4g}" in str(finding)


def test_it_saves_replays_and_resumes(tmp_path):
    seeds, options = np.float32([101, 102]), dict(domain=domains.box(100, 130), measure="ulp")
    path = tmp_path / "campaign"
    first = jfuzz.worst_error(gap_of_roots, seeds, save_to=path, max_executions=256, **options)
    (found,), (saved,) = first.findings, jfuzz.load(path).findings
    assert (saved.error, saved.expected) == (found.error, found.expected) and not first.warnings
    assert jfuzz.replay(gap_of_roots, path).findings[0].error == found.error
    assert not jfuzz.replay(lambda x: 1 / (jnp.sqrt(x + 1) + jnp.sqrt(x)), path).findings
    later = jfuzz.worst_error(gap_of_roots, seeds, resume=path, max_executions=8000, **options)
    assert [f.error for f in jfuzz.load(path).findings] == [f.error for f in later.findings]
    assert len(later.findings) == 1 and later.findings[0].error > found.error


@slow
def test_it_beats_sampling_in_half_precision():
    fn = lambda x: jax.nn.log_softmax(x.astype(jnp.bfloat16)).astype(jnp.float32)
    xs = np.float32(np.random.default_rng(0).uniform(-10, 10, (30_000, 8)))

    def worst(xs):
        exact = xs - np.log(np.exp(np.float64(xs)).sum(1, keepdims=True))
        return np.abs(np.asarray(jax.jit(jax.vmap(fn))(xs)) - exact).max()

    result = jfuzz.worst_error(fn, xs[:8], domain=domains.box(-10, 10), max_executions=30_000)
    (finding,) = result.findings
    assert finding.error >= worst(xs) and "log_softmax" in finding.site.source
    assert finding.error == pytest.approx(worst(np.asarray(finding.input)[None]))


@slow
def test_an_error_below_one_ulp_shows_and_shrinking_keeps_it():
    fn = lambda x: x["a"][0] * x["a"][1]
    seeds = {"a": np.ones((1, 6), np.float32), "unused": np.int32([3])}
    domain = {"a": domains.box(1, 2), "unused": domains.box(0, 9)}
    result = jfuzz.worst_error(fn, seeds, domain=domain, measure="ulp", max_executions=4000)
    (finding,) = result.findings
    assert 0.499 < finding.error <= 0.5 and finding.site.primitive == "mul"
    assert (finding.input["a"][2:] == 1).all() and finding.input["unused"] == 3


@slow
def test_ulps_are_those_of_the_returned_dtype():
    fn = lambda x: (3 * x).astype(jnp.bfloat16)
    options = dict(domain=domains.box(1, 2), measure="ulp", max_executions=2000)
    assert 0.49 < jfuzz.worst_error(fn, np.float32([1]), **options).findings[0].error < 0.501


@slow
def test_a_reference_of_ones_own_runs_as_written():
    exact = lambda x: jax.nn.gelu(x, approximate=False)
    options = dict(reference=exact, domain=domains.box(-8, 8), max_executions=4000)
    result = jfuzz.worst_error(jax.nn.gelu, np.float32([0]), **options)
    grid = np.linspace(-8, 8, 100_000, dtype=np.float32)
    worst = np.abs(jax.nn.gelu(grid) - exact(grid)).max()
    assert result.findings[0].error == pytest.approx(worst, rel=0.01)
    assert result.findings[0].site.counterpart.source.startswith("exact =")  # Not rounding.
    with pytest.raises(jfuzz.InputError, match="differs_from"):
        jfuzz.replay(jax.nn.gelu, result)
    assert jfuzz.replay(
        jax.nn.gelu, result, objective=objectives.differs_from(exact, rtol=0)
    ).findings


@slow
def test_an_overflow_is_an_infinite_error():
    fn = lambda x: jnp.log(1 + jnp.exp(x))
    options = dict(domain=domains.box(0, 100), max_executions=1000)
    result = jfuzz.worst_error(fn, np.float32([1]), **options)
    (finding,) = result.findings
    assert finding.error == np.inf and finding.site.primitive == "exp"
    assert json.loads(result.to_json())["findings"][0]["error"] == "inf"


@slow
def test_a_model_in_bfloat16():
    model, seeds = nn.Sequential([nn.Dense(16), nn.gelu, nn.Dense(3)]), np.zeros((2, 24), "f4")
    params, half = model.init(jax.random.key(0), seeds), in_dtype(model.apply, "bfloat16")
    options = dict(params=params, batched=True, domain=domains.box(-1, 1), max_executions=4000)
    (finding,) = jfuzz.worst_error(half, seeds, reference=model.apply, **options).findings
    xs = np.float32(np.random.default_rng(0).uniform(-1, 1, (4000, 24)))
    worst = lambda xs: np.abs(jax.jit(half)(params, xs) - model.apply(params, xs)).max()
    assert finding.error == pytest.approx(worst(finding.input[None]), rel=1e-3)
    assert finding.error > worst(xs) and "layers" in finding.site.module_path


@pytest.mark.parametrize(
    "options, message",
    [
        ({"measure": "ulps"}, "measure must be one of"),
        ({"reference": "float64"}, "reference must be a function"),
        ({"max_findings": 3}, "takes no max_findings"),
        ({"reference": lambda x: x[:1]}, "same structure and shapes"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.worst_error(jnp.sin, np.float32([[1, 2], [3, 4]]), **options)


@slow
def test_a_fused_search_with_64_bit_types_on():
    options = dict(domain=domains.box(100, 130), batch_size=2048, max_executions=20_000)
    with jax.enable_x64(True):
        (finding,) = jfuzz.worst_error(gap_of_roots, np.float32([101]), **options).findings
    truth = gap_of_roots(np.float64(finding.input), np)
    assert finding.error == abs(float(jax.jit(gap_of_roots)(finding.input)) - truth) > 9e-7


@slow
@pytest.mark.parametrize("measure, is_blamed", [("absolute", False), ("relative", True)])
def test_an_element_near_zero_makes_a_sum_the_cause_only_of_a_relative_error(measure, is_blamed):
    def fn(x):
        h = jnp.tanh(x)
        return h @ np.float32([[1, 1], [-1, 0]])

    seeds, fixed = np.float32([[0.703125, 0.70703125]]), domains.box(0.703, 0.708)
    half = in_dtype(fn, "bfloat16")
    result = jfuzz.worst_error(half, seeds, domain=fixed, measure=measure, max_executions=256)
    finding = result.findings[0]
    assert np.abs(finding.output - finding.expected).argmax() == 0
    assert (finding.site.primitive == "dot_general") == is_blamed


@slow
def test_the_rounding_of_an_input_is_called_that():
    half, seeds = in_dtype(lambda x: 2 * x, "bfloat16"), np.ones((1, 2), "f4")
    result = jfuzz.worst_error(half, seeds, domain=domains.box(1, 2), max_executions=256)
    assert "rounded as it comes in" in str(result)
