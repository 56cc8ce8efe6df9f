"""Wrong but finite results. Each function marks the line at fault with a comment."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfuzz
from jfuzz import domains, objectives
from jfuzz._findings.examine import Examiner
from jfuzz._frontends.target import Target, arrays_of
from jfuzz.references import in_dtype

slow = pytest.mark.slow


def locate(fn, objective, x, seed, params=None):
    x, seed = (np.float32(a) if isinstance(a, list | float) else a for a in (x, seed))
    examiner = Examiner(Target.of(fn, params, False), [objective])
    failure = examiner.confirm(0, arrays_of(params), x, seed)
    assert failure, "the input doesn't fail"
    return examiner.locate(failure)


def is_marked(site):
    return site.source.endswith("# here") and bool(site.evidence)


def rolling_mean(x, first_roll=3):
    def step(window, position):
        window = jnp.where(position >= first_roll, jnp.roll(window, -1), window)  # here
        window = window.at[jnp.minimum(position, 3)].set(x["values"][position])
        return window, window.sum() / jnp.minimum(position + 1, 4)

    return lax.scan(step, jnp.zeros(4), jnp.arange(8))[1][x["at"]]


def test_a_limit_that_is_off_by_one_inside_a_scan():
    seeds = {"values": np.float32([np.linspace(1.1, 2, 8)]), "at": np.int32([1])}
    objective = objectives.differs_from(lambda x: rolling_mean(x, 4))
    domain = {"values": domains.box(1, 2), "at": domains.box(0, 7)}
    result = jfuzz.run(rolling_mean, seeds, objective=objective, domain=domain, max_findings=1)
    site = result.findings[0].site
    assert is_marked(site) and site.iteration == (3,) and "tie" in site.evidence
    assert (site.chain[0].operands, site.chain[0].result) == (("3", "3"), "True")


def top_two(x):
    scores = jax.nn.relu(x)
    return jnp.sum(scores >= lax.top_k(scores, 2)[0][-1])  # here


def lost_mass(x):
    low = jnp.floor(x)
    high = jnp.ceil(x)  # here
    return (high - x) + (x - low)


def rare_branch(x):
    scaled = 2 * jnp.tanh(x)
    return jnp.where(x > 5, -scaled, scaled) + 2  # here


def in_a_cond(x):
    is_large = x.sum() > 100  # here
    return lax.cond(is_large, lambda: -x, lambda: x).sum()


def too_few_steps(x):
    def goes_on(state):
        is_far = jnp.abs(state[0] ** 2 - x) > 1e-3 * x
        return is_far & (state[1] < 6)  # here

    return lax.while_loop(goes_on, lambda s: ((s[0] + x / s[0]) / 2, s[1] + 1), (x, 0))[0]


@pytest.mark.parametrize(
    "fn, holds, x, seed",
    [
        (top_two, lambda x, y: y == 2, [3, -1, -2, -1, -5], [3, 2, 1, 0.5, -1]),
        (rare_branch, lambda x, y: y > 1, [1, 6, 7], [1, 2, 3]),
        pytest.param(lost_mass, lambda x, y: y > 0.99, [2, 0.5], [1.5, 0.5], marks=slow),
        pytest.param(in_a_cond, lambda x, y: y, [60, 70], [1, 2], marks=slow),
        pytest.param(too_few_steps, lambda x, y: abs(y * y / x - 1) < 0.01, 1e6, 2.0, marks=slow),
    ],
)
def test_a_broken_property_gets_the_decision(fn, holds, x, seed):
    assert is_marked(locate(fn, objectives.violates(holds), x, seed))


def huber_slope(r):
    is_small = r < 1  # here
    return jnp.where(is_small, r, jnp.sign(r))


def clipped_by_mistake(x):
    logits = jnp.minimum(x, 10)  # here
    return jax.nn.log_softmax(logits)


def wrong_sign(x):
    near = jnp.sin(x[0]) * jnp.cos(x[1]) + jnp.cos(x[0]) * jnp.sin(x[1])
    far = jnp.sin(x[0]) * jnp.cos(x[1]) - jnp.cos(x[0]) * jnp.sin(x[1])  # here
    return jnp.where(x[0] < 50, near, far)


def last_of_the_best(x):
    return jnp.argmax(x)  # here


@pytest.mark.parametrize(
    "fn, reference, x, seed",
    [
        (huber_slope, lambda r: jnp.clip(r, -1, 1), [0.3, -2.5, 4, -3], [0.3, 0.1, 4, -0.5]),
        (wrong_sign, lambda x: jnp.sin(x.sum()), [60, 1], [1, 1]),
        pytest.param(clipped_by_mistake, jax.nn.log_softmax, [12, 11, 0], [1, 2, 3], marks=slow),
        pytest.param(
            last_of_the_best, lambda x: 2 - x[::-1].argmax(), [1, 0, 1], [1, 2, 3], marks=slow
        ),
    ],
)
def test_a_disagreement_gets_the_decision(fn, reference, x, seed):
    assert is_marked(locate(fn, objectives.differs_from(reference), x, seed))


def test_a_cast_pairs_no_two_values_that_differ():
    def cancels(x):
        big = x["n"] * jnp.clip(x["a"], 0)
        return (big + 1.25) - big  # here

    result = jfuzz.run(
        cancels,
        {"n": np.int32([3, 50]), "a": np.float32([-1, 2])},
        domain={"n": domains.box(1, 5_000_000), "a": domains.box(-10, 10)},
        objective=objectives.differs_from(in_dtype(cancels, "float64"), atol=0.1),
        max_findings=1,
    )
    (finding,) = result.findings
    assert is_marked(finding.site) and finding.site.primitive == "sub"
    told = f"sub gives {finding.output:g} in float32, but 1.25 in float64"
    assert finding.site.chain[0].result == told


def angle_in_half(x):
    angle = x.astype(jnp.bfloat16) * 3  # here
    return jnp.sin(angle.astype(jnp.float32))


def cancels_at_one_step(x):
    def step(total, a):
        decayed = 0.9 * total
        change = (a + 1.1) - a  # here
        return decayed + change, None

    return lax.scan(step, 0.0, x, reverse=True)[0]


def beside_a_harmless_cancellation(x):
    slight = 1e-9 * ((x + 0.01) - x)
    root = jnp.sqrt(x + 1)
    return slight + (root - jnp.sqrt(x))  # here


def summed_in_half(x):
    def step(total, a):
        return total + a, None  # here

    terms = jnp.full(600, x).astype(jnp.bfloat16)
    return lax.scan(step, jnp.bfloat16(0), terms)[0].astype(jnp.float32)


def only_a_cast(x):
    narrow = x.astype(jnp.float16)  # here
    return 2 * narrow.astype(jnp.float32)


@pytest.mark.parametrize(
    "fn, x, iteration",
    [
        (angle_in_half, 1001.0, ()),
        (cancels_at_one_step, [1, 3e7, 2, 3], (1,)),
        pytest.param(beside_a_harmless_cancellation, 3e6, (), marks=slow),
        pytest.param(summed_in_half, 1.0, (), marks=slow),
        pytest.param(only_a_cast, 1.0004, (), marks=slow),
    ],
)
def test_lost_precision_gets_the_line_that_loses_it(fn, x, iteration):
    objective = objectives.differs_from(in_dtype(fn, "float64"), atol=0, rtol=1e-4)
    site = locate(fn, objective, x, x)
    assert is_marked(site) and site.iteration == iteration


def variance(x):
    squares = jnp.mean(x * x)
    return squares - jnp.mean(x) ** 2  # here


@slow
def test_rounding_is_named_under_a_property_and_in_the_reference():
    x, seed = [3000.1, 3000.2, 3000.4], [1, 2, 3]
    assert is_marked(
        locate(variance, objectives.violates(lambda x, y: abs(y - 0.02) < 0.01), x, seed)
    )
    assert is_marked(locate(variance, objectives.differs_from(jnp.var), x, seed))
    half = objectives.differs_from(in_dtype(variance, "bfloat16"))
    assert is_marked(locate(variance, half, [30.1, 30.2, 31], seed))


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.leaky_relu(nn.Dense(16)(nn.relu(nn.Dense(16)(x)))))[0]


@slow
@pytest.mark.parametrize("kind", ["property", "other weights"])
def test_a_network_that_only_just_fails_is_not_blamed_on_a_unit(kind):
    """Reversing almost any of its units would cure it."""
    seeds = np.float32(np.random.default_rng(0).normal(0, 0.1, (16, 8)))
    params = Network().init(jax.random.key(0), seeds[0])
    other = jax.tree.map(lambda a: a * 1.01, params)
    objective = objectives.violates(lambda x, y: 0.5 - abs(y))
    if kind == "other weights":
        objective = objectives.differs_from(lambda _, x: Network().apply(other, x), atol=0.02)
    options = dict(params=params, objective=objective, domain=domains.box(-5, 5))
    for key in range(4):
        result = jfuzz.run(Network().apply, seeds, key=key, max_findings=1, **options)
        site = result.findings[0].site
        # Linen numbers the layers as they are made, so the first to run has the last number.
        assert site is None if kind == "property" else site.module_path.endswith("Dense_2")


def test_a_decision_that_every_input_needs_is_not_named():
    fn = lambda x: jnp.where(x > 0, 2 * x, 0)
    assert locate(fn, objectives.violates(lambda x, y: y < 3), 2.0, 1.0) is None


def test_a_decision_inside_a_derivative_rule_has_its_own_line():
    def backward(r, g):
        is_small = r < 1  # here
        return (g * jnp.where(is_small, r, jnp.sign(r)),)

    def huber(r):
        return jnp.where(jnp.abs(r) < 1, r * r / 2, jnp.abs(r) - 0.5)

    loss = jax.custom_vjp(huber)
    loss.defvjp(lambda r: (huber(r), r), backward)
    site = locate(jax.grad(loss), objectives.differs_from(jax.grad(huber)), -2.5, 0.5)
    assert is_marked(site) and site.backward


def drops_a_count(ids):
    return jnp.zeros(4).at[ids].add(1).sum()  # here


def gives_up(x):
    def step(state):
        level = state - 0.3 * jnp.sqrt(state) - 0.5 * (state < 0.2)
        return level + 0 * jnp.log(level)  # here

    return jnp.nan_to_num(lax.while_loop(lambda level: level > 0.05, step, x), nan=7.0)


@slow
@pytest.mark.parametrize(
    "fn, holds, x, seed, told",
    [
        (drops_a_count, lambda x, y: y == 2, np.int32([1, 4]), np.int32([1, 2]), "out of bounds"),
        (gives_up, lambda x, y: y < 1, 0.1, 0.01, "NaN"),
    ],
)
def test_a_silent_error_that_the_seed_lacks_is_evidence(fn, holds, x, seed, told):
    site = locate(fn, objectives.violates(holds), x, seed)
    assert is_marked(site) and told in site.evidence and "not on its seed" in site.evidence


def test_a_wrong_constant_is_named_where_it_is_written():
    def total(x):
        count, start = len(x), 0.3  # here
        squares = x**2
        return (start + squares.sum()) / count

    result = jfuzz.compare(total, lambda x: jnp.mean(x**2), np.float32([[1.3, 2.1, 0.7]]))
    assert is_marked(result.findings[0].site), result
