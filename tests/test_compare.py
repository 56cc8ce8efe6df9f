"""Two implementations of one thing. A line that is at fault ends with a comment."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jfuzz
from jfuzz import domains, objectives, references

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)
rng = np.random.default_rng(0)


def compared(fn, reference, shape, dtype="float32", bounds=(-3, 3), **options):
    domain = domains.arrays(shape, domains.box(*bounds), dtype=dtype)
    return jfuzz.compare(fn, reference, domain=domain, **{"max_executions": 2048} | options)


def is_marked(site):
    return site.source.endswith("# here")


def streamed_logsumexp(x, extra=0.0):
    def step(carry, block):
        top = jnp.maximum(carry[0], block.max())
        total = carry[1] * jnp.exp(carry[0] - top) + jnp.exp(block - top).sum() + extra  # here
        return (top, total), None

    top, total = lax.scan(step, (-jnp.inf, 0.0), x.reshape(4, 4).astype(jnp.float32))[0]
    return (top + jnp.log(total)).astype(x.dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float32"), slow("float16")])
def test_a_correct_pair_passes_without_a_tolerance(dtype):
    assert compared(streamed_logsumexp, jax.nn.logsumexp, (16,), dtype).status == "passed"


def test_a_slip_far_below_the_rounding_is_logic_and_gets_both_lines():
    def plain(x):
        return jnp.log(jnp.exp(x - x.max()).sum()) + x.max()

    result = compared(lambda x: streamed_logsumexp(x, 1e-5), plain, (16,), "bfloat16")
    (finding,) = result.findings
    assert finding.difference == "logic" and is_marked(finding.site)
    assert "jnp.log(jnp.exp" in finding.site.counterpart.source and not result.warnings


def test_cancellation_is_rounding():
    careful = lambda x: jnp.log1p(jnp.exp(x[0]))
    lossy = lambda x: jnp.log(1 + jnp.exp(x[0]))  # here
    (finding,) = compared(lossy, careful, (2,), bounds=(-15, -14)).findings
    assert finding.difference == "rounding" and is_marked(finding.site)
    truth = np.log1p(np.exp(np.float64(finding.input[0])))
    assert abs(finding.output - truth) > 1000 * abs(finding.expected - truth)


@pytest.mark.slow
def test_small_outputs_are_no_excuse_and_a_typed_constant_is_no_fault():
    assert compared(lambda x: 0 * x, lambda x: 1e-9 * jnp.sin(x), (4,)).findings
    typed, exact = (lambda x: 0.7978846 * x), lambda x: x * jnp.sqrt(2 / jnp.pi)
    assert compared(typed, exact, (4,)).status == "passed"


@pytest.mark.slow
def test_a_table_that_numpy_computed_is_allowed_its_rounding():
    turns = np.exp(1j * np.arange(8) / 3)
    computed = lambda x: x * jnp.cos(jnp.arange(8) / 3)
    assert compared(computed, lambda x: (x * turns).real, (8,)).status == "passed"


@pytest.mark.parametrize(
    "wrong, words",
    [
        (lambda y: y.at[4:].multiply(3), "y[4:8, :] is 3 times the reference's"),
        slow(lambda y: -y, "opposite sign"),
        slow(lambda y: y.T, "transposed"),
        slow(lambda y: jnp.roll(y, 1, 0), "one place later along axis 0"),
    ],
)
def test_the_report_gives_the_pattern(wrong, words):
    result = compared(lambda x: wrong(jnp.exp(x)), jnp.exp, (8, 8))
    assert words in " ".join(str(result).split())
    titles = [axes.get_title() for axes in result.findings[0].plot().axes]
    assert "y of the reference" in titles and "<img" in result.to_html()


def test_a_backward_rule_is_compared_and_its_line_is_named():
    @jax.custom_vjp
    def product(a, b):
        return a * jnp.exp(b)

    def backward(saved, g):
        of_a = g * jnp.exp(saved[1])
        of_b = g * jnp.exp(saved[1]) * saved[0] * 0.99  # here
        return of_a, of_b

    product.defvjp(lambda a, b: (product(a, b), (a, b)), backward)
    seeds = {"a": rng.normal(size=(2, 4)), "b": rng.normal(size=(2, 4))}
    (finding,) = jfuzz.compare(product, lambda a, b: a * jnp.exp(b), seeds).findings
    assert finding.site.backward and is_marked(finding.site)
    assert "the gradient of x['b'] is 0.99 times" in str(finding)


@pytest.mark.slow
def test_two_slopes_at_a_kink_are_both_right():
    by_choice = lambda x: jnp.where(x > 0, x, -x)
    assert compared(by_choice, jnp.abs, (4,), gradient=True).status == "passed"


@pytest.mark.slow
def test_a_gap_that_grows_from_the_seed_is_reported_where_it_is_plain():
    options = {"domain": domains.box(-2, 2), "max_findings": 1}
    (finding,) = jfuzz.compare(lambda x: 1 + x, jnp.exp, np.zeros((1, 1)), **options).findings
    assert abs(finding.output - finding.expected) > 0.02


@pytest.mark.slow
def test_an_overflow_that_leaves_the_output_finite_is_found_by_default():
    def normed(x):
        power = jnp.square(x).mean()  # here
        return jnp.tanh(x * lax.rsqrt(power + 1e-3))

    domain = domains.arrays((4,), domains.box(-400, 400), dtype="float16")
    result = jfuzz.run(normed, np.ones((1, 4)), domain=domain, max_executions=4096)
    (finding,) = result.findings
    assert finding.objective == "hidden_overflow" and is_marked(finding.site)
    assert np.isfinite(finding.output).all() and np.abs(finding.input).max() > 255
    assert jfuzz.replay(normed, result).status == "failed"


def test_a_tolerance_means_what_isclose_means():
    objective = objectives.differs_from(jnp.tanh, atol=0.1)
    verdict = lambda x: jfuzz.explain(lambda x: x, np.float32(x), objective=objective).status
    assert [verdict(0.6), verdict(0.8)] == ["passed", "failed"]
    with pytest.raises(jfuzz.InputError, match="objective"):
        jfuzz.compare(jnp.sin, jnp.sin, np.ones((1, 2)), objective=objective)


def test_products_round_as_on_a_device():
    a, b = np.float32(rng.normal(size=(2, 4, 4)))
    halves = [np.float64(side.astype(jnp.bfloat16)) for side in (a, b)]
    np.testing.assert_allclose(references.as_on(jnp.dot, "tpu")(a, b), np.dot(*halves), atol=1e-6)
    error = np.abs(references.as_on(jnp.dot, "gpu")(a, b) - a @ b).max()
    assert 1e-5 < error < 1e-2
    exact = lambda a, b: jnp.dot(a, b, precision="highest")
    np.testing.assert_allclose(references.as_on(exact, "tpu")(a, b), a @ b, atol=1e-6)


@pytest.mark.slow
def test_a_pytorch_module_is_a_reference_and_stays_as_it_was():
    torch = pytest.importorskip("torch")
    layers = {
        "dense": torch.nn.Linear(4, 4),
        "norm": torch.nn.BatchNorm1d(4),
        "act": torch.nn.SiLU(),
    }
    module = torch.nn.Sequential(collections.OrderedDict(layers))
    before = {name: a.clone() for name, a in module.state_dict().items()}

    def port(params, x, epsilon):
        h = x @ params["dense.weight"].T + params["dense.bias"]
        h = (h - h.mean(0)) / jnp.sqrt(h.var(0) + epsilon)  # here
        return jax.nn.silu(h)

    options = {"params": {name: a.numpy() for name, a in before.items()}, "max_executions": 128}
    given = references.from_torch(module), np.float32(rng.normal(size=(2, 8, 4)))
    right = jfuzz.compare(lambda *a: port(*a, 1e-5), *given, gradient=True, **options)
    assert right.status == "passed", right
    (finding,) = jfuzz.compare(lambda *a: port(*a, 1e-6), *given, **options).findings
    assert is_marked(finding.site) and "in norm" in finding.site.evidence
    assert all(torch.equal(a, before[name]) for name, a in module.state_dict().items())
    with pytest.raises(jfuzz.InputError, match="eval"):
        jfuzz.compare(jnp.sin, references.from_torch(torch.nn.Dropout()), np.ones((1, 64)))


@pytest.mark.slow
def test_a_gap_that_only_a_batch_has_is_not_called_rounding():
    shaky = jax.custom_batching.custom_vmap(lambda x: jnp.sin(x))
    shaky.def_vmap(lambda size, batched, x: (jnp.cos(x), True))
    (finding,) = compared(shaky, jnp.sin, (2,)).findings
    assert finding.batch and finding.site is None and finding.difference != "rounding"


def test_a_fused_pytorch_operation_is_allowed_its_inner_rounding():
    torch = pytest.importorskip("torch")

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)

    fused = jfuzz.references.from_torch(lambda x: torch.nn.functional.layer_norm(x, [24]))
    equal_rows = np.linspace(0.1, 3, 16, dtype=np.float32).reshape(2, 8, 1) * np.ones(24, "f")
    assert np.abs(jax.jit(norm)(equal_rows)).max() > 1e-5  # PyTorch gives 0.
    result = jfuzz.compare(norm, fused, equal_rows, max_executions=64)
    assert result.status == "passed" and not result.warnings, result


def test_pytorch_layers_that_check_their_dtypes_run_in_float64():
    torch = pytest.importorskip("torch")
    x = np.float32(np.random.default_rng(0).normal(size=(2, 4, 4)))
    convolution, recurrent = torch.nn.Conv1d(4, 4, 3), torch.nn.GRU(2, 4)
    both = lambda x: recurrent(convolution(x))[0]
    wide = jfuzz.references.in_dtype(jfuzz.references.from_torch(both), "float64")
    np.testing.assert_allclose(wide(x), both(torch.from_numpy(x)).detach(), atol=1e-6)


@pytest.mark.slow
def test_a_constant_that_scales_the_cotangent_is_not_taken_for_rounding():
    doubled = jax.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (g * 2.1,))
    domain = domains.arrays((4,), domains.box(-2, 2), dtype="bfloat16")
    result = jfuzz.compare(doubled, lambda x: x + x, domain=domain, max_executions=64)
    assert result.findings[0].difference == "logic"


def test_a_slip_is_placed_behind_a_constant_that_pytorch_holds_rounded():
    torch = pytest.importorskip("torch")

    def port(x):
        centred = jnp.tanh(x - jnp.array([0.485, 0.456, 0.406], x.dtype))
        return jax.nn.silu(centred)

    original = lambda x: torch.nn.functional.gelu(
        torch.tanh(x - torch.tensor([0.485, 0.456, 0.406]))
    )
    seeds = np.float32([[0.13, 0.92, -0.7]])
    result = jfuzz.compare(port, jfuzz.references.from_torch(original), seeds)
    assert "silu" in result.findings[0].site.source, result


def test_one_huge_output_does_not_hide_the_overflow_that_ruins_the_others():
    rng = np.random.default_rng(0)
    up, down = np.float32(rng.normal(size=(16, 32))), np.float32(rng.normal(size=(32, 16)))

    def block(x):
        normed = x * jax.lax.rsqrt(jnp.square(x).mean() + 1e-5)
        return x + jax.nn.gelu((normed - 1) @ up) @ down

    half, x = jfuzz.references.in_dtype(block, "float16"), np.float32([1600, *rng.normal(size=15)])
    result = jfuzz.explain(half, x, objective=jfuzz.objectives.differs_from(block, atol=0.05))
    assert "jnp.square" in result.findings[0].site.source, result


def test_an_fft_may_leave_its_rounding_where_the_reference_has_zeros():
    def by_fft(x):
        return jnp.fft.irfft(jnp.fft.rfft(x[0], 16) * jnp.fft.rfft(x[1], 16), 16)[:15]

    spikes = 3 * np.eye(8, dtype=np.float32)[np.random.default_rng(0).integers(0, 8, (16, 2))]
    result = jfuzz.compare(by_fft, lambda x: jnp.convolve(*x), spikes, max_executions=256)
    assert result.status == "passed"


def test_a_pass_says_if_it_allowed_for_a_cast_that_only_the_function_has():
    narrow = lambda x: jnp.tanh(x).astype(jnp.bfloat16).astype(np.float32)
    with pytest.warns(jfuzz.HealthWarning, match="narrow_inside.*bfloat16"):
        jfuzz.compare(narrow, jnp.tanh, np.float32([[0.1], [0.7]]), max_executions=64)


def test_the_element_that_is_shown_is_one_that_fails():
    fn = lambda x: (jnp.sin(x) * 1.5, jnp.cos(x) * 100)
    result = jfuzz.compare(fn, lambda x: (jnp.sin(x), jnp.cos(x)), np.float32([[0.5], [1]]))
    assert f"y[0][0] = {1.5 * np.sin(0.5):.4g}, the reference gives" in str(result)


@pytest.mark.parametrize(
    "fn, reference",
    [
        (jnp.zeros_like, jfuzz.on_host(lambda x: 1e-8 * np.tanh(x))),
        (lambda x: (x, x * np.nan), lambda x: (x, x + np.nan)),
    ],
    ids=["within the tolerance of 0", "an output that is always NaN"],
)
def test_a_comparison_that_could_not_fail_is_inconclusive(fn, reference):
    with pytest.warns(jfuzz.HealthWarning, match="tested_nothing"):
        result = jfuzz.compare(fn, reference, np.float32([[0.1], [0.7]]), max_executions=64)
    assert result.status == "inconclusive"


def test_a_bitcast_is_allowed_the_rounding_of_its_operand():
    fn = lambda x: (x * 1.1).view(np.int32).view(np.float32)
    result = jfuzz.compare(fn, lambda x: x * 1.1, np.float32([[0.1], [0.7]]), max_executions=64)
    assert result.status == "passed"


def test_a_comparison_of_integers_has_a_report_with_plots():
    result = jfuzz.compare(lambda i: i // 2, lambda i: (i + 1) // 2, np.int32([[0, 5]]))
    assert "the reference gives 3" in result.to_html()


class Counting(nnx.Linear):
    def __init__(self):
        super().__init__(3, 2, rngs=nnx.Rngs(0))
        self.last = nnx.Cache(jnp.zeros(3))


def train_step(model, x, rate=0.1, caches=False):
    loss, slopes = nnx.value_and_grad(lambda model: (model(x) ** 2).sum())(model)
    if rate:
        model.bias[...] -= rate * slopes["bias"][...]
    if caches:
        model.last[...] = x
    return loss


@pytest.mark.parametrize(
    "options, status",
    [
        ({"rate": 0.4}, "failed"),
        pytest.param({"rate": 0}, "failed", marks=pytest.mark.slow),
        pytest.param({"caches": True}, "passed", marks=pytest.mark.slow),
    ],
)
def test_what_a_step_writes_into_its_weights_is_compared(options, status):
    step, seeds = lambda model, x: train_step(model, x, **options), np.eye(3, dtype=np.float32)
    plain = lambda model, x: train_step(model, x)
    result = jfuzz.compare(step, plain, seeds, params=Counting(), max_executions=64)
    assert result.status == status
    assert status == "passed" or "the new params.bias" in str(result)


def test_pytorch_modules_that_change_their_state_or_input_are_left_as_they_were():
    torch = pytest.importorskip("torch")
    table, norm = torch.nn.Embedding(5, 4, max_norm=0.1), torch.nn.BatchNorm1d(4)
    weights = table.weight.detach().clone()
    reference = references.from_torch(lambda ids: norm(table(ids)))
    result = jfuzz.compare(lambda ids: jnp.ones((3, 4)), reference, np.int32([[1, 2, 4]]))
    assert result.findings and (table.weight == weights).all()
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()
    in_place = references.from_torch(torch.nn.LeakyReLU(0.01, inplace=True))
    options = {"gradient": True, "max_executions": 64}
    assert not jfuzz.compare(jax.nn.leaky_relu, in_place, np.float32([[-1, 2]]), **options).findings


@pytest.mark.slow
def test_a_step_that_returns_what_it_writes_may_be_compared_with_a_pure_one():
    def step(model, x):
        train_step(model, x)
        return model.bias[...]

    pure = lambda model, x: model.bias[...] - 0.2 * model(x)
    options = {"params": Counting(), "max_executions": 64}
    assert jfuzz.compare(step, pure, np.eye(3, dtype=np.float32), **options).status == "passed"


def within(shape, low, high, dtype="float32"):
    return domains.arrays(shape, domains.box(low, high), dtype=dtype)


def status_of(fn, reference, seeds=None, **options):
    return jfuzz.compare(fn, reference, seeds, max_executions=1024, **options).status


def test_half_precision_excuses_only_what_it_touches():
    def rotated(dtype):
        return lambda x, position: x * jnp.cos(position.astype(dtype) / 2).astype(x.dtype)

    domain = within((8,), 1, 2, "bfloat16"), within((8,), 0, 4096, "int32")
    (finding,) = jfuzz.compare(rotated("bfloat16"), rotated("float32"), domain=domain).findings
    assert finding.difference == "rounding"


@pytest.mark.slow
def test_an_unrelated_argument_in_half_precision_hides_no_cancellation():
    one_pass = lambda x, c: ((x * x).mean() - x.mean() ** 2, c * 2)
    domain = within((16,), 1000, 1001), within((2,), 0, 1, "bfloat16")
    assert status_of(one_pass, lambda x, c: (x.var(), c * 2), domain=domain) == "failed"


@pytest.mark.slow
def test_a_table_in_half_precision_hides_no_other_table():
    def scaled(base):
        table = jnp.cos(jnp.outer(jnp.arange(8.0), base ** -(jnp.arange(4) / 4))).astype("bfloat16")
        return lambda x: x * table

    assert compared(scaled(1e4), scaled(2e4), (8, 4), "bfloat16").status == "failed"


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
def test_two_that_are_equal_only_in_their_domain_pass(dtype):
    domain = domains.arrays((5,), domains.simplex(), dtype=dtype), within((5,), -3, 3, dtype)
    short = lambda p, z: jax.nn.logsumexp(z) - p @ z
    assert status_of(short, lambda p, z: -p @ jax.nn.log_softmax(z), domain=domain) == "passed"


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "status"), [(1, "passed"), (1.001, "failed")])
def test_merged_weights_are_allowed_their_rounding(scale, status):
    w, a, b, seeds = (np.float32(rng.normal(size=s)) for s in [(8, 8), (8, 2), (2, 8), (4, 8)])
    params = {"w": w, "a": a, "b": b, "merged": w + scale * a @ b}
    apart = lambda p, x: x @ p["w"] + x @ p["a"] @ p["b"]
    assert status_of(lambda p, x: x @ p["merged"], apart, seeds, params=params) == status


@pytest.mark.slow
def test_scores_that_a_softmax_rounds_to_one_number_are_no_tie():
    picked = lambda x, scores: x[jnp.argmax(scores)]
    seeds = np.float32([[1e-30, 3e-30, 2e-30]])
    both = lambda x: picked(x, x), lambda x: picked(x, jax.nn.softmax(x))
    assert status_of(*both, seeds) == "passed"


@pytest.mark.parametrize(("bounds", "status"), [((-6, 6), "passed"), slow((-7, -5), "failed")])
def test_a_tail_counts_only_where_the_seeds_are_in_it_too(bounds, status):
    textbook = lambda x: x * (1 + lax.erf(x / np.sqrt(2))) / 2
    library = lambda x: jax.nn.gelu(x, approximate=False)
    assert compared(textbook, library, (4,), bounds=bounds).status == status


class Cached(nnx.Module):
    def __init__(self):
        self.index, self.mean = nnx.Cache(jnp.int32(0)), nnx.BatchStat(jnp.zeros(2))


def stepping(stride, keeps_mean=False):
    def step(model, x):
        model.index[...] += stride
        model.latest = nnx.Intermediate(x)
        if keeps_mean:
            model.mean[...] = x
        return 2 * x

    return step


def test_an_index_that_both_steps_write_is_compared_and_other_state_is_named():
    with pytest.warns(jfuzz.HealthWarning, match="state_uncompared.*params.mean"):
        result = compared(stepping(2), stepping(1, True), (2,), params=Cached())
    assert "the new params.index" in str(result.findings[0])


@pytest.mark.slow
def test_replay_compares_the_backward_pass_if_the_search_did():
    doubled = jax.custom_vjp(jnp.sin)
    doubled.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (2 * g * jnp.cos(x),))
    result = compared(doubled, jnp.sin, (2,))
    objective = objectives.differs_from(jnp.sin)
    assert jfuzz.replay(doubled, result, objective=objective).status == "failed"
    assert jfuzz.replay(jnp.sin, result, objective=objective).status == "passed"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:search_restarted")
def test_a_comparison_that_ended_at_a_seed_can_go_on(tmp_path):
    wrong = lambda x: jnp.where(x > 0, 2 * x, x)
    options = {"seeds": np.float32([[1], [-1]]), "domain": domains.box(-2, 2)}
    first = jfuzz.compare(wrong, lambda x: x, save_to=tmp_path, **options)
    assert first.executions == 0 and first.failed_at_start.tolist() == [True, False]
    more = {"resume": tmp_path, "max_findings": 5, "max_executions": 256}
    again = jfuzz.compare(wrong, lambda x: x, **more, **options)
    assert again.failed_seeds[1] and again.executions == 256


@pytest.mark.slow
def test_pixels_that_are_averaged_in_half_precision_pass():
    def brightness(dtype):
        return lambda image: (image.astype(dtype) / 255 - 0.5).mean().astype("bfloat16")

    domain = within((16,), 0, 255, "uint8")
    assert status_of(brightness("bfloat16"), brightness("float32"), domain=domain) == "passed"


@pytest.mark.slow
def test_weights_that_are_looked_up_and_added_in_half_precision_pass():
    table = jnp.float32(np.random.default_rng(0).normal(size=32))
    bag = lambda dtype: lambda ids: table.astype(dtype)[ids].sum().astype("bfloat16")
    domain = within((16,), 0, 31, "int32")
    assert status_of(bag("bfloat16"), bag("float32"), domain=domain) == "passed"


@pytest.mark.filterwarnings("ignore:gradient_unchecked")
@pytest.mark.parametrize(
    ("gradient", "status"), [(None, "inconclusive"), (True, "inconclusive"), (False, "passed")]
)
def test_a_rule_for_weights_that_pytorch_cannot_check_does_not_pass(gradient, status):
    pytest.importorskip("torch")
    scaled = jax.custom_vjp(lambda w, x: w * x)
    scaled.defvjp(lambda w, x: (w * x, (w, x)), lambda kept, g: (7 * g * kept[1], g * kept[0]))
    options = {"params": jnp.full(2, 2.0), "gradient": gradient, "max_executions": 64}
    result = compared(scaled, references.from_torch(lambda x: 2 * x), (2,), **options)
    assert result.status == status
