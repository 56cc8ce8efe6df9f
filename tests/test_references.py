import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfuzz
from jfuzz import domains, objectives
from jfuzz.references import in_dtype

RNG = np.random.default_rng(0)
X = np.float32(1000 + RNG.normal(size=6))


def variance(x):
    squares = jnp.mean(x.astype(jnp.float32) ** 2)
    return squares - jnp.mean(x) ** 2


def test_float64_is_exact_and_stays_inside():
    exact = in_dtype(variance, "float64")
    assert abs(variance(X) - np.var(np.float64(X))) > 1e-3
    for call in (exact, jax.jit(exact), lambda x: jax.jit(jax.vmap(exact))(x[None])[0]):
        assert call(X).dtype == np.float32
        np.testing.assert_allclose(call(X), np.var(np.float64(X)), rtol=1e-6)
    assert jnp.ones(1).dtype == np.float32
    np.testing.assert_allclose(jax.grad(exact)(X), (X - X.mean()) / 3, atol=1e-3)
    with jax.enable_x64(True):
        assert exact(X).dtype == np.float64


def test_half_precision_is_what_numpy_gives():
    def fn(x):
        return x.astype(jnp.float32) * x

    x = np.float32([0.1, 3.3, 300])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(in_dtype(fn, jnp.float16)(x), np.float16(x) ** 2)
    half = x.astype(jnp.bfloat16)
    np.testing.assert_array_equal(in_dtype(fn, "bfloat16")(x), np.float32(half * half))
    masked = in_dtype(lambda x: jnp.where(x > 1, x, jnp.finfo(x.dtype).min), "float16")
    assert masked(x)[0] == -65504


def everything(x, scale):
    matrix = 3 * jnp.eye(6) + jnp.outer(x, x).astype(jnp.bfloat16) / 8
    x = jnp.linalg.solve(matrix, x) + jnp.diagonal(jnp.linalg.cholesky(matrix))
    x = lax.scan(lambda c, a: (c + jnp.tanh(a), c), jnp.float32(0), x)[1]
    x = lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] / 2), (0, x))[1]
    x = lax.cond(x[1] > 0, jax.nn.softplus, jnp.sort, x).at[jnp.array([0, 0])].add(1.0)
    x += jax.random.normal(jax.random.key(0), (6,)) + jnp.abs(jnp.fft.fft(x)) / 8
    x = jax.pure_callback(np.sin, jax.ShapeDtypeStruct((6,), np.float32), x)
    return {"y": jnp.convolve(x, jnp.ones(2)) * scale, "n": jnp.argmax(jnp.arange(3.0))}


@pytest.mark.parametrize("dtype, atol", [("float16", 0.02), ("bfloat16", 0.1), ("float64", 0.01)])
def test_it_is_the_same_function(dtype, atol):
    x = np.float32(RNG.normal(size=6))
    copy = jax.jit(lambda x, s: in_dtype(lambda x: everything(x, s), dtype)(x))(x, 1.5)
    np.testing.assert_allclose(copy["y"], jax.jit(everything)(x, 1.5)["y"], atol=atol)
    assert copy["n"] == 2 and copy["n"].dtype == np.int32


def test_custom_derivatives_stay():
    flipped = jax.custom_vjp(lambda x: x)
    flipped.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    for dtype in ("float16", "float64"):
        assert jax.grad(in_dtype(lambda x: 2 * flipped(x), dtype))(1.0) == -2


def test_a_finding_names_the_line_that_loses_precision():
    objective = objectives.differs_from(in_dtype(variance, "float64"), atol=0.01)
    seeds = np.float32(RNG.normal(size=(4, 6)))
    result = jfuzz.run(
        variance, seeds, objective=objective, domain=domains.box(-2e3, 2e3), max_findings=1
    )
    (finding,) = result.findings
    assert abs(jax.jit(variance)(finding.input) - np.var(np.float64(finding.input))) > 0.01
    assert finding.site.primitive == "sub" and finding.site.source.startswith("return squares")
    assert "in float64" in str(finding) and not result.warnings


def classifier(params, x):
    return jax.nn.relu(x @ params[0]) @ params[1]


@pytest.mark.filterwarnings("ignore:unconfirmed")
def test_a_half_precision_copy_disagrees_near_every_seed():
    rng = np.random.default_rng(1)
    params = [np.float32(rng.normal(size=shape) / 6) for shape in ((32, 32), (32, 5))]
    half, seeds = in_dtype(classifier, "float16"), np.float32(rng.normal(size=(8, 32)))
    options = dict(params=params, objective=objectives.label_differs_from(half))
    result = jfuzz.run(classifier, seeds, domain=domains.ball(0.5), per_seed=1, **options)
    assert result.failed_seeds.all() and result.executions < 16_000
    for x in result.failures.inputs:
        assert jax.jit(classifier)(params, x).argmax() != jax.jit(half)(params, x).argmax()
    assert "the reference gives class" in str(result)
    assert len(jfuzz.replay(classifier, result, **options).findings) == 1


@pytest.mark.filterwarnings("ignore:unconfirmed")
def test_many_seeds_each_reach_the_thin_band_where_a_copy_disagrees():
    """The long steps that suit other objectives under `per_seed` jump across the band."""
    rng = np.random.default_rng(2)
    params = [np.float32(rng.normal(size=shape) / 11) for shape in ((128, 32), (32, 5))]
    half, seeds = in_dtype(classifier, "float16"), np.float32(rng.normal(size=(64, 128)))
    options = dict(params=params, objective=objectives.label_differs_from(half), per_seed=1)
    result = jfuzz.run(classifier, seeds, domain=domains.ball(1), max_executions=32_000, **options)
    assert result.failed_seeds.sum() >= 60


def test_bad_input():
    with pytest.raises(jfuzz.InputError, match="dtype must be one of"):
        in_dtype(variance, "int8")
    with pytest.raises(jfuzz.InputError, match="same classes"):
        jfuzz.run(jnp.sin, X[None], objective=objectives.label_differs_from(lambda x: x[:3]))
