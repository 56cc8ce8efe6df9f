"""What is compiled, and that the cache never answers for another function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from counting import compilations
from flax import nnx

import jfuzz
from jfuzz import domains, objectives, references, strategies
from jfuzz._core import compiling

SEEDS, BOX = np.float32([[0.5, 0.6, 0.7]]), domains.box(0, 1)


def barrier(edge):
    return lambda x: jnp.log(edge - x.sum())


def sum_is_small(x):
    return (x + 1e4).sum() - 3e4


class Scaled(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.float32(2.6))


RUNS = {
    "a finding": lambda: jfuzz.run(barrier(2.51), SEEDS, domain=BOX, max_findings=1),
    "a clean run": lambda: jfuzz.run(barrier(3.51), SEEDS, domain=BOX, max_executions=5000),
    "gradients of a module": lambda: jfuzz.run(
        lambda model, x: jnp.sqrt(jnp.maximum(model.scale - x.sum(), 0) ** 2),
        SEEDS,
        params=Scaled(),
        domain=domains.ball(0.5),
        objective=objectives.non_finite_grad(),
        max_findings=1,
    ),
    "a wider reference": lambda: jfuzz.run(
        sum_is_small,
        SEEDS * 0,
        domain=BOX,
        objective=objectives.differs_from(references.in_dtype(sum_is_small, "float64")),
        max_findings=1,
    ),
    "a part of your own": lambda: jfuzz.run(
        barrier(2.52),
        SEEDS,
        domain=BOX,
        strategy=strategies.random_walk(mutators=[lambda m: m.high]),
        max_findings=1,
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_an_identical_second_run_compiles_nothing(name):
    compiling._cache.clear()  # Another test may have made the same run.
    with compilations() as first:
        before = RUNS[name]()
    with compilations() as second:
        after = RUNS[name]()
    assert first and not second
    assert bool(before.findings) == (name != "a clean run")
    assert [f.input.tolist() for f in before.findings] == [f.input.tolist() for f in after.findings]


def test_after_an_edit_only_the_function_is_compiled():
    jfuzz.run(barrier(2.53), SEEDS, domain=BOX, max_findings=1)
    with compilations() as events:
        result = jfuzz.run(barrier(2.54), SEEDS, domain=BOX, max_findings=1)
    assert result.findings[0].site.primitive == "log"
    assert len(events) == 3  # To search and shrink, to confirm, and to locate.


def test_a_changed_closure_gets_a_new_verdict():
    limits, host = np.full(2000, 9, np.float32), {"shift": 9.0}

    def by_constant(x):
        return jnp.log(limits - x.sum())

    def by_callback(x):
        def shifted(a):
            return np.float32(host["shift"] - a)

        return jnp.log(jax.pure_callback(shifted, x[0], x.sum(), vmap_method="expand_dims"))

    def findings(fn):
        options = {"strategy": strategies.uniform(), "max_executions": 1024}
        return len(jfuzz.run(fn, SEEDS, domain=BOX, **options).findings)

    assert [findings(by_constant), findings(by_callback)] == [0, 0]
    limits, host = np.where(np.arange(2000) == 1000, 2.5, limits), {"shift": 2.5}
    assert [findings(by_constant), findings(by_callback)] == [1, 1]


def test_equal_code_on_another_line_is_blamed_there():
    def first(x):
        return jnp.sqrt(x[0] - 0.25)

    def second(x):
        return jnp.sqrt(x[0] - 0.25)

    for fn in (first, second):
        result = jfuzz.run(fn, SEEDS, domain=BOX, max_findings=1)
        sites = result.findings[0].site, result.approaches[0].site
        assert {site.line for site in sites} == {fn.__code__.co_firstlineno + 1}


@pytest.mark.parametrize(
    "one, other",
    [
        (lambda x: 1 / (x * 0.0), lambda x: 1 / (x * -0.0)),
        (lambda x: x.sum(0), lambda x: x.sum(1)),
        (lambda x: x[0] - x[1], lambda x: x[1] - x[0]),
        (lambda x: jax.jit(lambda y: y + 1)(x), lambda x: jax.jit(lambda y: y + 2)(x)),
        (jax.jacrev(lambda x: x * jax.lax.stop_gradient(x)), jax.jacrev(lambda x: x * x)),
    ],
)
def test_programs_that_differ_a_little_share_no_executable(one, other):
    x = np.float32([[1, 2], [3, 5]])
    for fn in (one, other):
        np.testing.assert_array_equal(compiling.jit(fn, compiling.HASTY)(x), jax.jit(fn)(x))


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(compiling, "_cache", type(compiling._cache)(3, lambda entry: 1))
    for n in range(5):
        assert compiling.jit(lambda x, n=n: x + n, compiling.HASTY)(np.int32(1)) == n + 1
    assert len(compiling._cache) == 3


def test_the_settings_of_jax_are_left_alone():
    before = dict(jax.config.values)
    jfuzz.run(barrier(2.51), SEEDS, domain=BOX, max_findings=1)
    assert jax.config.values == before


def test_changing_an_earlier_closures_array_hides_no_fault():
    def search(weights):
        options = {"strategy": strategies.uniform(), "max_executions": 64, "max_findings": 1}
        return jfuzz.run(lambda x: jnp.log(weights - x[0]).sum(), SEEDS, domain=BOX, **options)

    room = np.empty(5016, np.float32)
    aligned = room[-room.ctypes.data % 64 // 4 :][:5000]  # JAX uses such memory without a copy.
    aligned[:] = 0.6
    assert search(aligned).findings
    aligned[:] = 2
    assert search(np.full(5000, 0.6, np.float32)).findings


def test_donating_an_earlier_closures_array_breaks_no_later_search():
    def search(weights):
        options = {"strategy": strategies.uniform(), "max_executions": 64}
        return jfuzz.run(lambda x: jnp.log(weights - x[0]).sum(), SEEDS, domain=BOX, **options)

    search(first := jnp.full(5000, 7.0))
    jax.jit(lambda a: -a, donate_argnums=0)(first)
    assert search(jnp.full(5000, 7.0)).status == "passed"
