"""The engine is one definition, on the host and fused, at any width."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from jfuzz import coverage, domains, mutators, objectives, strategies
from jfuzz._campaign.search import Search
from jfuzz._core.settings import own_settings
from jfuzz._core.sharding import Placement
from jfuzz._engine import sizing

SEEDS = {"x": np.zeros((3, 2, 3), "f"), "n": np.ones((3, 2), "i"), "ids": np.ones((3, 5), "i")}
DOMAIN = {"x": domains.ball(1.0), "n": domains.box(-(2**31), 2**31 - 1), "ids": domains.tokens(9)}
EVERY_MUTATOR = [getattr(mutators, name)() for name in mutators.__all__ if name != "Mutation"]


def mixed(example):
    return jnp.log(5.5 - example["x"].sum()) + example["n"][0] * 1e-9 + example["ids"] * 0.1


@pytest.mark.parametrize("wide", [False, True], ids=["32 bits", "64 bits"])
@pytest.mark.parametrize(
    "strategy",
    [
        strategies.guided(mutators=EVERY_MUTATOR),
        strategies.tensorfuzz(),
        strategies.deephunter(coverage=coverage.top_k()),
    ],
    ids=lambda strategy: strategy.name,
)
def test_steps_on_the_host_keep_the_types_of_fused_ones_and_the_domain(strategy, wide):
    objective = objectives.violates(lambda x, y: y + 3)
    search = Search.of(mixed, objective, DOMAIN, strategy, batch_size=64, per_seed=2)
    types = lambda tree: jax.tree.map(lambda a: (a.shape, a.dtype), tree)
    with own_settings(), jax.enable_x64(wide):
        compiled = search.compiled(SEEDS, None, Placement(), executions=640)
        state = compiled.start(np.uint32([0, 1]), SEEDS, [])
        traced = jax.eval_shape(lambda s: compiled.engine.step(compiled.traced([]), s)[0], state)
        for _ in range(10):
            state, _ = compiled.engine.step(compiled.on_host([]), state)
            floats, ints = state.points.code
            assert np.abs(floats).max() <= 1 and set(ints[:, :5].ravel()) <= set(range(9))
    assert types(state) == types(traced)


@pytest.mark.slow
def test_a_search_that_widens_fuses_and_sweeps_resumes_as_if_unbroken(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "_FUSING_WORK", {True: 2**24})

    def run(**options):
        fn = lambda x: jnp.sin(9 * x) + jnp.sqrt(3 + jnp.cos(7 * x).sum() * x[0])
        parts = [mutators.block_noise(), mutators.newton()]
        strategy = strategies.guided(mutators=parts, coverage=coverage.output())
        result = jfuzz.run(
            fn, np.zeros((2, 3)), domain=domains.ball(1), strategy=strategy, **options
        )
        return result.executions, result.corpus.execution.tolist(), result.corpus.coverage.tolist()

    whole = run(max_executions=20_000)
    assert 19_400 < whole[0] <= 20_000 and max(whole[1]) > 4096
    assert 3000 - 64 < run(max_executions=3000, save_to=tmp_path)[0] <= 3000
    assert run(max_executions=12_000, resume=tmp_path)[0] > 11_400
    assert run(max_executions=20_000, resume=tmp_path) == whole


def test_a_long_chain_keeps_its_values_and_its_gradient():
    def chain(x):
        for _ in range(20):
            x = x * 1.01 + 0.001 * jnp.sin(x)
        return jnp.log(jnp.abs(x - 0.7).sum() - 0.01)

    result = jfuzz.run(chain, np.zeros((1, 12)), domain=domains.box(-1, 1), max_findings=1)
    assert np.isnan(jax.jit(chain)(result.findings[0].input))


def test_an_attack_crosses_dead_units():
    """At the seed and at nearly every other point, every unit is off and the gradient is zero."""
    signs = np.float32(np.random.default_rng(0).choice([-1, 1], (6, 100)))

    def scores(x):
        return jnp.stack([1.0, jax.nn.relu(signs @ x - 60 - 9 * np.arange(6)).sum()])

    options = dict(objective=objectives.label_changes(), domain=domains.ball(1.0), per_seed=1)
    result = jfuzz.run(scores, np.zeros((20, 100)), max_executions=1280, **options)
    assert result.failed_seeds.all()
    assert (np.maximum(result.failures.inputs @ signs.T - 60, 0).sum(1) > 1).all()


@pytest.mark.slow
def test_several_factorizations_at_once_do_not_deadlock():
    """Under a plain `vmap`, jaxlib 0.10 hangs on this with two cores."""
    script = """
import jax.numpy as jnp, numpy as np, jfuzz
def fn(x):
    return [jnp.linalg.qr(x + n)[0] + jnp.linalg.eigh(x * n)[1] for n in (1, 2)]
box = jfuzz.domains.box(-1, 1)
options = dict(strategy=jfuzz.strategies.uniform(), batch_size=256, max_executions=256 * 40)
print(jfuzz.run(fn, np.ones((1, 16, 16)), domain=box, **options).executions)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert printed.split() == [str(256 * 40)]
