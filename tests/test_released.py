"""Files that each release saved, and what that release said of them."""

import json
import pathlib
import shutil

import jax
import numpy as np
import pytest
import released

import jfuzz

DATA = pathlib.Path(__file__).parent / "data" / "released"
FACTS = {
    f"{file.parent.name}/{strategy}": facts
    for file in sorted(DATA.glob("*/facts.json"))
    for strategy, facts in json.loads(file.read_text()).items()
}


def strategy_of(name):
    return name.partition("/")[2]


def restored(name):
    checkpoints = pytest.importorskip("orbax.checkpoint")
    with checkpoints.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(DATA / f"{name}_state")


@pytest.mark.parametrize("name", FACTS)
def test_a_campaign_loads_replays_and_resumes(name, tmp_path):
    facts, path = (
        FACTS[name]["campaign"],
        shutil.copytree(DATA / f"{name}_campaign", tmp_path / "c"),
    )
    saved = jfuzz.load(path)
    again = jfuzz.replay(released.model, path, params=released.LIMIT)
    resumed = released.run(strategy_of(name), resume=path, max_executions=facts["executions"] + 160)
    for result in (saved, again, resumed):
        assert [finding.site.primitive for finding in result.findings] == facts["sites"]
    assert resumed.executions == facts["executions"] + 160 and not resumed.warnings
    assert saved.corpus_size == facts["corpus_size"]
    assert np.isin(resumed.corpus.number, saved.corpus.number).any()


@pytest.mark.parametrize("name", FACTS)
def test_a_fuzzer_state_keeps_its_counts_suspects_and_corpus(name):
    facts, fuzzer = FACTS[name], released.fuzzer(strategy_of(name))
    state = fuzzer.upgrade(restored(name))
    inputs, found = fuzzer.suspects(state)
    assert {k: float(v) for k, v in fuzzer.metrics(state).items()} == facts["metrics"]
    assert jax.tree.map(lambda a: a.tolist(), inputs) == facts["suspects"]
    assert found.tolist() == facts["found"]
    result = fuzzer.result(state, released.LIMIT)
    assert sorted(finding.site.primitive for finding in result.findings) == facts["sites"]
    assert result.corpus.number.tolist() == facts["corpus"] and not result.warnings

    types = lambda tree: jax.tree.map(lambda a: (a.shape, a.dtype), tree)
    stepped, _ = jax.eval_shape(fuzzer.step, state, released.LIMIT)
    fresh = jax.eval_shape(fuzzer.init, 0, released.SEEDS, released.LIMIT)
    assert types(stepped) == types(fresh) == types(fuzzer.upgrade(restored(name), released.LIMIT))


@pytest.mark.parametrize("name", ["0.1.0/tensorfuzz", "0.2.0/guided"])
def test_an_upgraded_state_goes_on(name):
    fuzzer = released.fuzzer(strategy_of(name))
    state, info = fuzzer.step(fuzzer.upgrade(restored(name)), released.LIMIT)
    before = FACTS[name]["metrics"]
    assert fuzzer.metrics(state)["executions"] == before["executions"] + 16
    assert fuzzer.metrics(state)["failures"] == before["failures"] + info.failed
    with pytest.raises(jfuzz.InputError, match="not a saved Fuzzer state"):
        fuzzer.upgrade({"model": np.zeros(3)})


def test_a_remembered_failure_is_opened_and_replayed(tmp_path, monkeypatch):
    (saved,) = shutil.copytree(DATA / "0.2.0" / "remembered", tmp_path / ".jfuzz").iterdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_CURRENT_TEST", released.CURRENT_TEST)
    (finding,) = jfuzz.load(saved).findings
    assert abs(finding.input["x"][0] - 0.25) <= 1.01e-4
    with pytest.raises(AssertionError, match="(?s)still fails on 1 .*log at .*was remembered"):
        released.fuzzed()(floor=0)
