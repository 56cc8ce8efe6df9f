"""How well the default search finds and shrinks, on faults that random search misses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfuzz
from benchmarks import faults
from benchmarks.faults import unseen
from jfuzz import domains, objectives

CASES = {case.name: case for case in [*faults.CASES, *unseen.CASES]}


@pytest.mark.parametrize(
    "name",
    [
        "all_masked_attention",
        "nested_conditions",
        pytest.param("integer_conjunction", marks=pytest.mark.slow),
        pytest.param("leave_one_out_std", marks=pytest.mark.slow),
    ],
)
def test_hard_faults_are_found(name):
    case = CASES[name]
    result = jfuzz.run(
        case.fn, case.seeds, max_findings=1, max_executions=50_000, **faults.options(case)
    )
    (finding,) = result.findings
    assert faults.shallow.fails(case, finding.input)
    inside = jax.tree.map(
        lambda x, a, b: np.all((a <= x) & (x <= b)), finding.input, case.low, case.high
    )
    assert all(jax.tree.leaves(inside))


def test_a_lane_rounds_a_small_sum_as_its_input_does_alone():
    """Summed in pairs, as a library would, equal elements have a variance of exactly 0."""
    spread = lambda x: jnp.sqrt(jnp.mean(x**2) - jnp.mean(x) ** 2)
    seeds, options = np.linspace(0, 100, 64).reshape(2, 32), {"max_findings": 1}
    results = [jfuzz.run(spread, seeds, key=key, **options) for key in range(5)]
    assert np.median([result.executions for result in results]) <= 320
    assert not any(result.warnings for result in results)


def test_an_easy_fault_does_not_hide_rare_ones():
    def three_faults(x):
        common = jnp.sqrt(x[0] + 0.5)  # One input in four.
        narrow = jnp.log(jnp.abs(x[1] - 0.3) + jnp.abs(x[2] - 0.6) - 5e-4)  # One in 8 million.
        distant = jnp.exp(6 * x[3:].sum())  # Under one in a billion.
        return common + narrow + distant

    result = jfuzz.run(
        three_faults, np.zeros((1, 20)), domain=domains.box(-1, 1), max_executions=16_000
    )
    assert sorted(f.site.primitive for f in result.findings) == ["exp", "log", "sqrt"]


def test_a_fault_in_two_of_784_elements_shrinks_to_those_two():
    def fn(x):
        return jnp.sqrt(jnp.maximum(0.5 - x[100], x[600] + 0.25)) + x.sum()

    options = dict(domain=domains.box(-1, 1), strategy=jfuzz.strategies.uniform())
    (finding,) = jfuzz.run(fn, np.zeros((1, 784)), max_findings=1, **options).findings
    assert finding.changed_before_shrinking == 784
    assert np.flatnonzero(finding.input).tolist() == [100, 600]
    assert 0.5 < finding.input[100] < 0.6 and -0.3 < finding.input[600] < -0.25


def test_shrinking_keeps_the_fault():
    def fn(x):
        return jnp.log(9 - x[0]) + jnp.sqrt(1 - x[0])

    options = dict(domain=domains.box(0, 100), strategy=jfuzz.strategies.uniform(), max_findings=1)
    (finding,) = jfuzz.run(fn, np.zeros((1, 1)), **options).findings
    assert finding.site.primitive == "log" and 9 <= finding.input[0] < 11


def test_an_endless_loop_is_cut_off():
    def halve_to_one(x):
        return lax.while_loop(lambda v: jnp.abs(v - 1) > 0.5, lambda v: v / 2, x[0])

    def fn(x):
        return lax.cond(x[1] > 0, halve_to_one, jnp.sum, x) + jnp.log(8 - x[1])

    with pytest.warns(jfuzz.HealthWarning, match="endless_loop"):
        result = jfuzz.run(fn, [[4.0, 1.0]], domain=domains.box(-9, 9), max_executions=2000)
    assert result.findings[0].input[1] >= 8 and result.findings[0].input[0] >= 0.5


def test_a_callback_is_fuzzed_with_a_warning():
    def fn(x):
        outside = jax.pure_callback(
            lambda a: np.float32(np.sum(a)), jax.ShapeDtypeStruct((), "float32"), x
        )
        return jnp.log(7 - outside)

    with pytest.warns(jfuzz.HealthWarning) as caught:
        result = jfuzz.run(fn, np.zeros((1, 8)), domain=domains.box(-1, 1), max_findings=1)
    assert result.findings[0].input.sum() >= 7
    assert [str(w.message).split(":")[0] for w in caught] == ["not_vectorized", "no_gradient"]


def test_parameter_gradients_of_a_large_model_are_screened():
    params = {"w": jnp.ones((300, 300)) / 300, "steps": jnp.int32(0)}

    def loss(params, x):
        return jnp.sqrt(jnp.sum(jnp.maximum(x @ params["w"], 0) ** 2))

    def fuzzer(batch_size):
        objective, strategy = objectives.non_finite_grad(wrt="params"), jfuzz.strategies.uniform()
        return jfuzz.Fuzzer(
            loss,
            objective=objective,
            domain=domains.box(-1, 1.2),
            strategy=strategy,
            batch_size=batch_size,
        )

    search = fuzzer(256)
    state = search.init(0, np.ones((1, 300)), params)
    step = jax.jit(search.step).lower(state, params).compile()
    assert step.memory_analysis().temp_size_in_bytes < 256 * params["w"].nbytes / 10
    for _ in range(4):
        state, _ = step(state, params)
    (finding,) = search.result(state, params).findings
    assert np.isnan(jax.grad(lambda w: loss({"w": w}, finding.input))(params["w"])).any()


def test_a_property_guides_through_steps_and_every_seed_gets_its_share():
    seeds = np.float32(np.random.default_rng(0).uniform(1, 2, (5, 12)))
    seeds[4] = 0.1
    result = jfuzz.run(
        lambda x: x.sum(),
        seeds,
        objective=objectives.violates(lambda x, y: (y < 1.45 * x.size + 4) & (y > 2), name="band"),
        domain=domains.ball(0.55, step=0.05),
        per_seed=3,
    )
    assert result.stop_reason == "seeds_done" and result.findings[0].objective == "band"
    assert result.failed_at_start.tolist() == [False] * 4 + [True]
    assert np.bincount(result.failures.seed_index).tolist() == [3] * 4
    steps = (result.failures.inputs - seeds[result.failures.seed_index]) / 0.05
    assert np.abs(steps - np.rint(steps)).max() < 1e-4 and np.abs(steps).max() < 11.001
    assert (result.failures.inputs.sum(1) >= 21.4 - 1e-5).all()


def test_a_seed_is_broken_toward_a_class_that_is_not_the_runner_up():
    def scores(x):
        # The runner-up draws near as x falls and never wins. The last class wins in one corner.
        return jnp.stack([0.0, -0.4 - 0.1 * x.mean(), 10 * x.mean() - 9.5])

    options = dict(objective=objectives.label_changes(), domain=domains.ball(1.0), per_seed=1)
    seeds = np.zeros((2, 200), np.float32)
    result = jfuzz.run(scores, seeds, max_executions=10_000, **options)
    assert result.failed_seeds.all() and (result.failures.inputs.mean(1) >= 0.95).all()


def test_a_thin_band_of_your_own_is_found_for_every_seed_in_a_few_steps():
    weights = np.float32(np.random.default_rng(0).normal(size=(50, 8)) / 7)
    band = objectives.violates(lambda x, y: jnp.abs(y - 1) - 1e-4)
    seeds = np.float32(np.random.default_rng(1).uniform(-0.1, 0.1, (16, 50)))
    options = dict(objective=band, domain=domains.ball(0.5), per_seed=1, max_executions=640)
    assert jfuzz.run(lambda x: jnp.tanh(x @ weights).sum(), seeds, **options).failed_seeds.all()


def test_sweeps_find_a_fault_that_no_margin_leads_to_and_resume_as_if_unbroken(tmp_path):
    def hashed(n):
        """One input in 65,536 fails, and nothing says how near the others came."""
        bits = jax.random.bits(jax.random.key(n[0])) >> 16
        return jnp.float32(jax.lax.clz(bits) // 32 + 1) * 3e38, n % 2

    def found(**options):
        result = jfuzz.run(hashed, np.ones((1, 1), int), domain=domains.box(0, 2**30), **options)
        return result.executions, [finding.execution for finding in result.findings]

    executions, (first,) = found(max_executions=2_000_000, max_findings=1)
    assert 20_000 < first <= executions < first + 512
    assert found(max_executions=first - 1, save_to=tmp_path) == (first - 1, [])
    assert found(max_executions=2_000_000, max_findings=1, resume=tmp_path) == (executions, [first])
