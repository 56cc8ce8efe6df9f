"""Searches without seeds, and over shapes that vary."""

import json
import os
import signal
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from jfuzz import _cli, objectives
from jfuzz._campaign.shape_plan import ShapePlan
from jfuzz._frontends.target import Target
from jfuzz.domains import (
    arrays,
    ball,
    box,
    derived,
    fixed,
    from_seeds,
    increasing,
    keys,
    positive_definite,
    relative,
    simplex,
    size,
    tokens,
)
from jfuzz.domains._shapes import Shapes

UNIT = box(0, 1)


def bessel(batch):
    n = jnp.float32(len(batch))
    return batch.var(0) * (n / (n - 1))


def blockwise_sum(x, block=12):
    """It forgets the last, partial block, unless that is the only one."""
    whole = len(x) // block
    return x[: whole * block].reshape(whole, block).sum(1).sum() if whole else x.sum()


def planned(fn, domain, executions=200_000, seconds=30):
    plan = ShapePlan(Shapes(domain, None), Target.of(fn, None, False), [])
    return plan.points(executions, seconds)


def test_seeds_are_drawn_from_a_domain_that_knows_its_shapes():
    domain = {
        "matrix": arrays((2, 3), UNIT, dtype="float16"),
        "bounded": box(np.zeros(2), [1, 9]),
        "scalar": UNIT,
        "ids": arrays(5, tokens(7, pad=0)),
        "mask": derived(lambda x: x["ids"] != 0),
        "key": keys(),
        "near zero": arrays(2, ball(0.5)),
    }
    (seeds,) = Shapes(domain, None).own_seeds
    assert {name: f"{a.dtype}{a.shape[1:]}" for name, a in seeds.items()} == {
        "matrix": "float16(2, 3)",
        "bounded": "float32(2,)",
        "scalar": "float32()",
        "ids": "int32(5,)",
        "mask": "bool(5,)",
        "key": "key<fry>()",
        "near zero": "float32(2,)",
    }
    assert (seeds["mask"] == (seeds["ids"] != 0)).all() and not seeds["near zero"].any()
    assert seeds["bounded"][:, 0].max() <= 1 < seeds["bounded"][:, 1].max()


@pytest.mark.filterwarnings("error")
def test_a_drawn_seed_that_fails_is_an_ordinary_finding():
    result = jfuzz.run(lambda a, b: jnp.log(a - b - 2), domain=(UNIT, UNIT), max_findings=1)
    assert result.failed_seeds.all() and not result.failed_at_start.any()
    assert "drawn from the domain" in str(result)


@pytest.mark.parametrize(
    "message, call",
    {
        "doesn't know its shape": lambda: jfuzz.run(jnp.log, domain=UNIT),
        "No seeds were given": lambda: jfuzz.run(jnp.log),
        r"defines x\[1\] by its seeds": lambda: jfuzz.run(jnp.add, domain=(UNIT, fixed())),
        "defines x by its seeds": lambda: jfuzz.run(jnp.log, domain=arrays(2, relative(1))),
        "Put arrays": lambda: jfuzz.run(
            abs, [[0.5]], domain=ball(1, within=arrays(size(1, 2), UNIT))
        ),
        "state has one shape": lambda: jfuzz.Fuzzer(abs, domain=arrays(size(1, 2), UNIT)).init(0),
        "no float output": lambda: jfuzz.run(jnp.argmax, domain=arrays(size(1, 2), UNIT)),
        "low is above high": lambda: size(3, 2),
        "whole number": lambda: arrays((None, 2), UNIT),
        "Make it smaller": lambda: arrays(size(1, 10**12), UNIT),
        "needs a domain": lambda: arrays(2, (0, 1)),
        "must name a type": lambda: arrays(2, UNIT, dtype="floaty"),
        "jax_enable_x64": lambda: arrays(2, UNIT, dtype="float64"),
        r"has shape \(9,\)": lambda: jfuzz.run(
            abs, np.ones((1, 9)), domain=arrays(size(1, 8), UNIT)
        ),
        "is both 2 and": lambda: jfuzz.run(
            abs, np.ones((1, 2, 3)), domain=arrays((size(1, 8),) * 2, UNIT)
        ),
        "Seed 0 is outside": lambda: jfuzz.run(
            abs, np.full((1, 2), 5.0), domain=arrays(size(1, 8), UNIT)
        ),
        "int32 in the domain": lambda: jfuzz.run(
            abs, np.full((1, 2), 0.5), domain=arrays(2, UNIT, dtype="int32")
        ),
        "cannot reshape": lambda: jfuzz.run(
            lambda x: x.reshape(99), domain=arrays(size(1, 8), UNIT)
        ),
    }.items(),
)
def test_bad_input_is_explained(message, call):
    with pytest.raises(jfuzz.InputError, match=message):
        call()


@pytest.mark.slow
def test_the_ends_and_the_powers_of_two_are_tried():
    sizes = {n for (n,) in planned(jnp.sum, arrays(size(1, 64), UNIT))}
    assert sizes == {1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64}
    assert len(planned(jnp.sum, arrays(size(1, 64), UNIT), executions=10**7, seconds=600)) == 64
    assert planned(jnp.sum, arrays(size(1, 64), UNIT), executions=128) == [(1,), (64,)]
    corners = {(2, 1), (2, 99), (300, 1), (300, 99)}
    assert corners < set(planned(jnp.sum, arrays((size(2, 300), size(1, 99)), UNIT)))


@pytest.mark.parametrize(
    "fn, wanted",
    [
        (blockwise_sum, {12, 13}),
        (lambda x: jnp.pad(x, (0, -len(x) % 20)).reshape(-1, 20).sum(1), {19, 20, 21, 41}),
        (lambda x: x * (jnp.arange(len(x)) % 27 > 0), {27, 28}),
        (lambda x: x / 2 if len(x) == 37 else x, {37}),
        (lambda x: x.reshape(11, -1), {11, 22, 55}),
    ],
)
def test_the_sizes_that_the_program_cares_about_are_tried(fn, wanted):
    assert wanted <= {n for (n,) in planned(fn, arrays(size(1, 64), UNIT))}


def test_a_block_that_only_large_sizes_have_is_seen():
    tried = planned(lambda x: blockwise_sum(x, 200), arrays(size(1, 1000), UNIT))
    assert {(199,), (200,), (201,), (513,), (1000,)} < set(tried)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_size_that_can_show_nothing_raises_no_warning():
    options = {"objective": objectives.rows_mix(), "max_findings": 1, "max_executions": 128}
    result = jfuzz.run(lambda x: x - x.mean(), domain=arrays(size(1, 2), UNIT), **options)
    assert result.findings[0].input.shape == (2,)


def test_a_shape_that_the_domain_lacks_is_skipped():
    with pytest.warns(jfuzz.HealthWarning, match=r"shapes_skipped: the shape \[1\]"):
        result = jfuzz.run(jnp.exp, domain=arrays(size(1, 2), simplex()), max_executions=128)
    assert [tried.shape for tried in result.shapes] == ["[2]"]


@pytest.mark.parametrize(
    "values, is_valid",
    [
        (simplex(), lambda x: np.allclose(x.sum(-1), 1, atol=1e-5)),
        (increasing(UNIT), lambda x: (np.diff(x) >= 0).all()),
        (positive_definite(), lambda x: (np.linalg.eigvalsh(np.float64(x)) > 0).all()),
    ],
)
def test_resized_seeds_stay_in_the_domain(values, is_valid):
    n = size(2, 5)
    small = Shapes(arrays((n, n), values), None).seeds((3,))
    large = Shapes(arrays((n, n), values), small).seeds((5,))
    assert small.shape[1:] == (3, 3) and large.shape[1:] == (5, 5)
    assert is_valid(small) and is_valid(large)


def test_seeds_of_several_sizes_keep_their_places_and_their_other_leaves():
    domain = {
        "x": arrays(size(1, 4), from_seeds()),
        "label": fixed(),
        "twice": derived(lambda x: jnp.tile(x["x"], 2)),
    }
    rows = [[1.0, 2.0], [3.0, 4.0, 5.0], [6.0, 7.0]]
    given = [{"x": x, "label": n, "twice": x + x} for n, x in enumerate(rows)]
    shapes = Shapes(domain, given)
    seeds = shapes.seeds((3,))
    assert seeds["x"].tolist() == [[1, 2, 1], [3, 4, 5], [6, 7, 6]]
    assert seeds["label"].tolist() == [0, 1, 2]
    assert (seeds["twice"] == np.tile(seeds["x"], 2)).all()
    assert shapes.are_given((3,)).tolist() == [False, True, False]
    assert repr(shapes.domain["x"].values) == "box(1, 7)"


@pytest.mark.filterwarnings("error")
def test_a_fault_of_one_row_is_found_from_seeds_of_sixteen():
    seeds = np.random.default_rng(0).random((3, 16, 4))
    result = jfuzz.run(bessel, seeds, domain=arrays((size(1, 16), 4), UNIT), max_findings=1)
    (finding,) = result.findings
    assert finding.input.shape == (1, 4) and np.isnan(bessel(finding.input)).all()
    assert "resized to shape [1, 4]" in str(result) and not result.failed_at_start.any()


def test_an_empty_array_is_a_size_too():
    result = jfuzz.run(jnp.mean, domain=arrays(size(0, 3), UNIT), max_findings=1)
    assert result.findings[0].input.shape == (0,)


@pytest.mark.slow
def test_the_shape_shrinks_to_the_smallest_that_fails():
    def overflows(x):
        return (jnp.float16(5000) * (1 + 0 * x.astype(jnp.float16))).sum()

    options = {"max_findings": 1, "max_executions": 128}
    result = jfuzz.run(overflows, domain=arrays(size(11, 18), UNIT), **options)
    assert result.findings[0].input.shape == (14,)  # 13 * 5000 < 65504 < 14 * 5000
    assert result.executions <= 128


def test_a_clean_report_lists_its_shapes_and_what_was_refused():
    def dot(a, b):
        assert len(a) != 2, "no pairs"
        return a @ b

    n = size(1, 3)
    with pytest.warns(jfuzz.HealthWarning, match=r"refuses the shape \(\[2\], \[2\]\).*no pairs"):
        result = jfuzz.run(dot, domain=(arrays(n, UNIT),) * 2, max_executions=600)
    assert not result.findings and "2 of 3 shapes: ([1], [1]), ([3], [3])" in str(result)
    assert result.executions == sum(tried.executions for tried in result.shapes) <= 600
    assert min(tried.executions for tried in result.shapes) >= 64
    alone = jfuzz.run(dot, domain=(arrays(3, UNIT),) * 2, max_executions=128)
    assert "only x[0] float32[3], x[1] float32[3]" in str(alone)


MODEL = """
import jax.numpy as jnp
MENDED = False
def two_faults(x):
    first = 1 / jnp.float32(len(x) - 1 + MENDED)
    return first * x, jnp.log(x - 0.5 * (len(x) == 3 and not MENDED) + 0.1)
"""


@pytest.fixture
def model(monkeypatch):
    module = types.ModuleType("shaped_model")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(MODEL, vars(module))
    return module


@pytest.mark.slow
def test_findings_of_two_shapes_are_saved_resumed_replayed_and_exported(model, tmp_path):
    domain = arrays(size(1, 3), UNIT)
    jfuzz.run(model.two_faults, domain=domain, max_findings=1, save_to=tmp_path)
    result = jfuzz.run(model.two_faults, domain=domain, max_executions=900, resume=tmp_path)
    loaded = jfuzz.load(tmp_path)
    assert [f.input.shape for f in loaded.findings] == [(1,), (3,)]
    assert loaded.shapes == result.shapes and loaded.executions <= 900
    assert [tried.shape for tried in loaded.shapes if tried.failing] == ["[1]", "[3]"]
    again = jfuzz.replay(model.two_faults, loaded)
    assert [f.site.identity for f in again.findings] == [f.site.identity for f in loaded.findings]
    exec(loaded.findings[1].as_test(), scope := {})
    with pytest.raises(AssertionError):
        scope["test_two_faults_non_finite"]()

    exec(MODEL.replace("False", "True"), vars(model))
    assert not jfuzz.replay(model.two_faults, tmp_path).findings
    with pytest.raises(jfuzz.InputError, match="another function"):
        jfuzz.run(model.two_faults, domain=domain, resume=tmp_path)


def test_the_shell_takes_a_shape(model, capsys):
    words = "run shaped_model:two_faults --shape 1:3 --box 0 1 --max-findings 1 --json"
    assert _cli.main(words.split()) == 1
    assert len(json.loads(capsys.readouterr().out)["findings"][0]["input"]) == 1


@pytest.mark.slow
def test_ctrl_c_between_two_shapes_returns_the_result_so_far(monkeypatch):
    seeds = Shapes.seeds

    def interrupting(self, point):
        if point == (2,):
            monkeypatch.undo()
            os.kill(os.getpid(), signal.SIGINT)
        return seeds(self, point)

    monkeypatch.setattr(Shapes, "seeds", interrupting)
    result = jfuzz.run(jnp.exp, domain=arrays(size(1, 9), UNIT), max_executions=1000)
    assert result.stop_reason == "interrupted" and result.executions
    assert result.shapes[0].shape == "[1]" and len(result.shapes) <= 2


@pytest.mark.slow
def test_a_proof_covers_every_shape_or_is_none():
    claim = {"objective": objectives.non_finite()}
    rows = np.full((1, 3, 1), 0.5, np.float32)
    proof = jfuzz.verify(bessel, rows, domain=arrays((size(1, 3), 1), UNIT), **claim)
    assert proof.status == "refuted" and proof.findings[0].input.shape == (1, 1)
    assert jfuzz.verify(bessel, domain=arrays((size(2, 3), 1), UNIT), **claim).status == "proved"
    too_many = arrays((size(2, 10_000), 1), UNIT)
    assert jfuzz.verify(bessel, domain=too_many, max_seconds=1, **claim).status == "unknown"


@pytest.mark.slow
def test_a_dropped_block_is_found_at_the_first_size_that_has_one():
    objective = objectives.differs_from(jnp.sum)
    domain = arrays(size(10, 64), UNIT)
    result = jfuzz.run(blockwise_sum, domain=domain, objective=objective, max_findings=1)
    assert result.findings[0].input.shape == (13,)


@pytest.mark.slow
def test_shapes_vary_with_params_batches_padding_and_a_time_limit():
    def mean_embedding(table, ids, mask):
        scores = jax.vmap(lambda row: table[row])(ids) * mask
        return scores.sum(1) / (mask.sum(1) - 4)

    domain = {
        "ids": arrays(size(3, 4), tokens(9, pad=0)),
        "mask": derived(lambda x: x["ids"] != 0),
    }
    options = {"params": jnp.arange(9.0), "batched": True, "max_seconds": 60, "max_findings": 1}
    (finding,) = jfuzz.run(mean_embedding, domain=domain, **options).findings
    assert finding.input["mask"].tolist() == [True] * 4
