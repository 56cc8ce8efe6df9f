import os
import signal
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jfuzz
from jfuzz import coverage, domains, objectives, strategies
from jfuzz._results import storage

UNIT = domains.box(-1, 1)
ZEROS = np.zeros((2, 3), np.float32)


def near_a_corner(x):
    return jnp.log(2.6 - x.sum())


def test_every_dtype_is_searched_exactly_and_the_seeds_are_left_alone():
    big = 2**32 - 3
    seeds = {
        "half": (jnp.zeros((2, 2), jnp.bfloat16), jnp.zeros(2, jnp.float16)),
        "count": np.full(2, big - 2, np.uint32),
        "flag": np.zeros(2, bool),
        "key": jax.random.split(jax.random.key(0), 2),
    }
    domain = {
        "half": UNIT,
        "count": domains.box(big - 4, big),
        "flag": domains.box(0, 1),
        "key": domains.fixed(),
    }

    def fn(x):
        bad = (
            x["flag"]
            & (x["count"] == np.uint32(big - 1))
            & (x["half"][0][1] > 0.5)
            & (x["half"][1] < -0.5)
        )
        return jnp.where(bad, jnp.nan, jax.random.uniform(x["key"]))

    (finding,) = jfuzz.run(fn, seeds, domain=domain, max_findings=1).findings
    assert np.isnan(jax.jit(fn)(finding.input)) and int(finding.input["count"]) == big - 1
    dtypes = lambda tree: jax.tree.map(lambda a: a.dtype, tree)
    assert dtypes(finding.input) == dtypes(seeds)
    assert not seeds["half"][0].any() and not seeds["flag"].any()


def test_coverage_reaches_what_noise_on_the_seed_cannot():
    def found(strategy):
        options = dict(domain=UNIT, strategy=strategy, max_executions=50_000, max_findings=1)
        return jfuzz.run(lambda x: jnp.sqrt(14 - x.sum()), np.zeros((1, 20)), **options)

    (finding,) = found(strategies.tensorfuzz()).findings
    assert finding.input.sum() > 14 and np.abs(finding.input).max() <= 1
    missed = found(strategies.seed_noise())
    assert not missed.findings and missed.stop_reason == "max_executions"
    assert 49_000 < missed.executions <= 50_000


def test_linen_batched_and_nnx_in_training_mode():
    dense = nn.Dense(1, kernel_init=nn.initializers.ones)
    options = dict(domain=UNIT, strategy=strategies.random_walk(), max_findings=1)
    variables = dense.init(jax.random.key(0), ZEROS)
    batched = lambda v, rows: jnp.log(2 - dense.apply(v, rows)[:, 0])
    (finding,) = jfuzz.run(batched, ZEROS, params=variables, batched=True, **options).findings
    assert finding.input.sum() >= 2 and finding.output.shape == ()

    norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    loss = lambda model, minibatch: jnp.log(1.3 + model(minibatch))
    assert jfuzz.run(loss, ZEROS[..., None], params=norm, **options).findings
    assert norm.var[...] == 1


def test_a_list_of_objectives_and_a_seed_that_already_fails():
    seeds = np.float32([[0, 0, 0], [1, 1, 1]])
    both = [objectives.non_finite(), objectives.violates(lambda x, y: x[0] + 0.9, name="low")]
    with pytest.warns(jfuzz.HealthWarning, match="seeds_fail: 1 of 2"):
        result = jfuzz.run(
            near_a_corner, seeds, objective=both, domain=UNIT, strategy=strategies.uniform()
        )
    assert [(f.objective, f.seed_index, f.execution > 0) for f in result.findings] == [
        ("non_finite", 1, False),
        ("low", 0, True),
    ]
    assert result.failed_seeds.tolist() == [True, False]


def test_a_failure_that_needs_the_batch_says_so_and_replays_so():
    @jax.custom_batching.custom_vmap
    def shaky(x):
        return x

    shaky.def_vmap(lambda size, batched, x: (jnp.where(x > 0.9, jnp.nan, x), True))
    result = jfuzz.run(
        shaky, ZEROS, domain=UNIT, strategy=strategies.uniform(), max_executions=4096
    )
    (finding,) = result.findings
    assert finding.batch and "vmap" in str(finding) and np.isfinite(shaky(finding.input)).all()
    assert jfuzz.replay(shaky, result).status == "failed"
    assert jfuzz.replay(lambda x: x, result).status == "passed"


@pytest.mark.parametrize(
    "name, fn, seeds, strategy",
    [
        ("ignores_input", lambda x: jnp.sign(x + 9), [[0.0, 1.0]], strategies.uniform()),
        ("mixed_scales", jnp.sin, [[i, 1e4 * i] for i in (1.0, 2, 3, 4)], strategies.uniform()),
        ("all_novel", jnp.sin, [np.arange(9.0).tolist()], strategies.tensorfuzz(threshold=1e-6)),
        ("none_novel", jnp.sin, [[0.0, 1.0]], strategies.tensorfuzz(threshold=50)),
    ],
)
def test_health_checks(name, fn, seeds, strategy):
    with pytest.warns(jfuzz.HealthWarning, match=name):
        result = jfuzz.run(fn, seeds, strategy=strategy, max_executions=4096)
    assert [warning.split(":")[0] for warning in result.warnings] == [name]


def test_ctrl_c_returns_the_result_so_far(capsys):
    def interrupt_once_searching():
        while signal.getsignal(signal.SIGINT) is before:
            threading.Event().wait(0.05)
        threading.Event().wait(3)
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.default_int_handler
    threading.Thread(target=interrupt_once_searching, daemon=True).start()
    options = dict(domain=UNIT, strategy=strategies.uniform(), max_seconds=60, progress=True)
    result = jfuzz.run(near_a_corner, ZEROS, **options)
    assert result.stop_reason == "interrupted" and result.findings and result.seconds < 30
    assert signal.getsignal(signal.SIGINT) is before
    assert "jfuzz: found non_finite" in capsys.readouterr().err


def test_parts_of_your_own():
    def nudge(mutation):
        step = jax.random.uniform(mutation.key, mutation.code.floats.shape, maxval=0.1)
        return mutation.code._replace(floats=mutation.code.floats + step)

    strategy = strategies.tensorfuzz(
        mutators=[nudge],
        schedule=lambda lane: lane.entry(0),
        coverage=lambda seen: seen.input.sum(),
    )
    result = jfuzz.run(
        near_a_corner, ZEROS, domain=UNIT, strategy=strategy, max_findings=1, batch_size=16
    )
    assert (result.failures.inputs > 0).all() and result.findings[0].execution < 2000


def test_a_resumed_run_finds_what_an_unbroken_one_finds(tmp_path):
    def fn(x):
        return jnp.log(2.2 - x[:3].sum()) + jnp.sqrt(9 + x[3:].sum())

    def run(fn=fn, domain=UNIT, **options):
        strategy = strategies.tensorfuzz(coverage=coverage.output(), corpus_size=32)
        return jfuzz.run(
            fn, np.zeros((4, 16)), domain=domain, strategy=strategy, batch_size=32, **options
        )

    whole = run(max_executions=40_000)
    run(max_executions=2_200, save_to=tmp_path / "run")
    resumed = run(max_executions=40_000, resume=tmp_path / "run")
    summary = lambda r: (
        r.executions,
        r.corpus_size,
        [(f.execution, f.input.tolist()) for f in r.findings],
    )
    assert whole.findings and summary(whole) == summary(resumed) == summary(
        jfuzz.load(tmp_path / "run")
    )
    np.testing.assert_array_equal(whole.corpus.coverage, resumed.corpus.coverage)
    np.testing.assert_array_equal(whole.failures.inputs, resumed.failures.inputs)
    with pytest.raises(jfuzz.InputError, match="another function"):
        run(lambda x: fn(x) + 1, resume=tmp_path / "run")
    with pytest.raises(jfuzz.InputError, match="another domain"):
        run(domain=domains.box(-2, 2), resume=tmp_path / "run")
    with pytest.raises(jfuzz.InputError, match="never overwrites"):
        run(save_to=tmp_path / "run")


def test_a_full_disk_loses_no_result_and_another_strategy_resumes(tmp_path, monkeypatch):
    options = dict(domain=UNIT, max_executions=8192, strategy=strategies.uniform())
    jfuzz.run(near_a_corner, ZEROS, save_to=tmp_path, **options)

    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(storage.Store, "save_result", full)
    options |= dict(max_executions=16_384, strategy=strategies.seed_noise())
    with pytest.warns(jfuzz.HealthWarning):
        result = jfuzz.run(near_a_corner, ZEROS, resume=tmp_path, **options)
    assert len(result.findings) == 1 and result.executions == 16_384
    assert sorted(w.split(":")[0] for w in result.warnings) == ["not_saved", "search_restarted"]


def test_a_damaged_checkpoint_costs_only_the_state_of_the_search(tmp_path):
    options = dict(domain=UNIT, strategy=strategies.uniform())
    saved = jfuzz.run(near_a_corner, ZEROS, max_executions=8192, save_to=tmp_path, **options)
    os.truncate(tmp_path / "checkpoint.npz", 100)
    with pytest.warns(jfuzz.HealthWarning, match="search_restarted: the checkpoint"):
        result = jfuzz.run(near_a_corner, ZEROS, max_executions=9216, resume=tmp_path, **options)
    assert len(result.findings) == len(saved.findings) == 1 and result.executions == 9216
