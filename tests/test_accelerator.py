"""What can be checked of a search on a GPU or a TPU without one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from jfuzz import domains, strategies
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._core import compiling
from jfuzz._engine import sizing

SEEDS = np.ones((4, 200), np.float32)
STRATEGIES = pytest.mark.parametrize(
    "strategy", [strategies.guided(), strategies.tensorfuzz()], ids=lambda s: s.name
)


def model(x):
    return jnp.log(jnp.tanh(x[:3] * x.mean()) ** 2 - x[0] * x[0] + 90)


@pytest.fixture
def dispatches(monkeypatch):
    """Sizes are chosen as for an accelerator. Each dispatch adds its lanes, if it is fused."""
    seen, advance, sweep = [], CompiledEngine.advance, CompiledEngine.sweep

    def watching(method):
        def watched(self, state, *rest):
            seen.append(state.width if isinstance(state.step, jax.Array) else None)
            return method(self, state, *rest)

        return watched

    monkeypatch.setattr(compiling, "on_cpu", lambda: False)
    monkeypatch.setattr(compiling, "usable", lambda options: {"xla_backend_optimization_level": 0})
    monkeypatch.setattr(CompiledEngine, "advance", watching(advance))
    monkeypatch.setattr(CompiledEngine, "sweep", watching(sweep))
    monkeypatch.setattr("jfuzz._campaign.campaign._DISPATCH_SECONDS", 1e6)  # As if it were fast.
    return seen


@STRATEGIES
def test_a_step_lowers_for_accelerators_with_no_float64_and_no_callback(strategy):
    fuzzer = jfuzz.Fuzzer(model, domain=domains.box(0, 9), strategy=strategy)
    leaves, structure = jax.tree.flatten(jax.eval_shape(fuzzer.init, 0, SEEDS))
    step = jax.jit(lambda leaves: jax.tree.leaves(fuzzer.step(structure.unflatten(leaves))[0]))
    with jax.numpy_rank_promotion("raise"):
        exported = jax.export.export(step, platforms=["cuda", "tpu"])(leaves)
    assert [(a.shape, a.dtype) for a in exported.out_avals] == [(a.shape, a.dtype) for a in leaves]
    assert not re.search(r"f64>|custom_call @\w*callback", exported.mlir_module())


@pytest.mark.parametrize(
    "strategy",
    [pytest.param(strategies.guided(), marks=pytest.mark.slow), strategies.seed_noise()],
    ids=lambda strategy: strategy.name,
)
def test_100_000_executions_take_few_dispatches_and_host_reads(strategy, dispatches, monkeypatch):
    read = {}

    def counting(convert):
        def counted(a, *args, **options):
            if dispatches and isinstance(a, jax.Array) and not isinstance(a, jax.core.Tracer):
                read.setdefault(id(a), (a, a.nbytes, len(dispatches)))  # JAX keeps the copy.
            return convert(a, *args, **options)

        return counted

    kind = type(jnp.zeros(()))
    for owner, names in {np: "asarray array", kind: "__int__ __bool__ __float__"}.items():
        for name in names.split():
            monkeypatch.setattr(owner, name, counting(getattr(owner, name)))
    options = {"domain": domains.box(0, 9), "strategy": strategy, "max_executions": 102_400}
    assert jfuzz.run(model, SEEDS, **options).executions == 102_400
    sizes = [size for _, size, dispatch in read.values() if dispatch < len(dispatches)]
    assert None not in dispatches and min(dispatches) >= 1024
    assert len(dispatches) <= 16 and len(sizes) <= 8 * len(dispatches) and sum(sizes) < 64 << 10


@pytest.mark.slow
def test_a_long_search_goes_on_to_fill_the_device(dispatches, monkeypatch):
    monkeypatch.setattr(sizing, "_LONG_SEARCH", 4096)
    monkeypatch.setattr(sizing, "_FEWEST_STEPS", 2)
    monkeypatch.setattr(sizing, "_ACCELERATOR_LANES", {False: (2048, 8192)})
    options = {"domain": domains.box(0, 1), "strategy": strategies.uniform()}
    result = jfuzz.run(jnp.sin, np.zeros((1, 2)), max_executions=33_000, **options)
    assert [*dict.fromkeys(dispatches)] == [2048, 8192] and result.executions == 32_768
