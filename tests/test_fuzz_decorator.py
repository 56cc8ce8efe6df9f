import concurrent.futures
import os
import pathlib
import subprocess
import sys
import textwrap

import handmade
import pytest

import jfuzz
from jfuzz._findings.memory import Memory

ROOT = pathlib.Path(__file__).parents[1]
SUITE = """
import pathlib
import jax.numpy as jnp
import pytest
from jfuzz import domains, testing

@pytest.fixture
def floor():
    return float(pathlib.Path(__file__).with_name("floor").read_text())

@pytest.mark.parametrize("shift", [0, 5])
@testing.fuzz(
    {"a": domains.arrays((2,), domains.box(-1, 1)), "b": domains.box(1, 2)}, max_executions=640
)
def test_log(a, shift, b, floor):
    return jnp.log(jnp.maximum(jnp.abs(a[0] - 0.25) - 1e-4, floor) + shift) * b
"""


def suite_in(folder, source):
    (folder / "floor").write_text("0")
    (file := folder / "test_suite.py").write_text(source)
    exec(compile(source, file, "exec"), module := {"__file__": str(file)})
    return module["test_log"]


def test_a_failure_is_tried_first_until_it_is_fixed(tmp_path, monkeypatch):
    test = suite_in(tmp_path, SUITE)
    with pytest.raises(AssertionError, match="(?s)log at .*tries this input first"):
        test(shift=0, floor=0)
    (saved,) = tmp_path.glob(".jfuzz/*/")
    assert abs(jfuzz.load(saved).findings[0].input["a"][0] - 0.25) <= 1.01e-4

    searches, clean = [], handmade.result(findings=[], warnings=[])
    monkeypatch.setattr(jfuzz.testing, "run_campaign", lambda *a, **k: searches.append(k) or clean)
    with pytest.raises(AssertionError, match="(?s)log at .*was remembered"):
        test(0, 0)
    assert not searches

    kept = (saved / "result.npz").read_bytes()
    narrower = suite_in(tmp_path, SUITE.replace("box(-1, 1)", "box(0.5, 1)"))
    for passing, content in [(test, kept[:99]), (narrower, kept)]:
        saved.mkdir(exist_ok=True)
        (saved / "result.npz").write_bytes(content)
        passing(0, 0)
    saved.mkdir()
    (saved / "result.npz").write_bytes(kept)
    test(shift=0, floor=1e-6)
    assert len(searches) == 3 and not saved.exists()


WITH_PARAMS = """
import jax.numpy as jnp
from jfuzz import domains, testing

@testing.fuzz(
    {{"a": domains.box(1, 2)}},
    params={{"w": jnp.full(2, {weight})}},
    params_domain=domains.ball(1.0),
    max_executions=256,
)
def test_log(a, params):
    return a * jnp.log(params["w"])
"""


def test_a_failure_is_forgotten_once_the_params_exclude_it(tmp_path):
    with pytest.raises(AssertionError, match="tries this input first"):
        suite_in(tmp_path, WITH_PARAMS.format(weight=0.5))()
    (saved,) = tmp_path.glob(".jfuzz/*/")
    assert -0.5 <= jfuzz.load(saved).findings[0].params["w"].min() <= 0
    with pytest.raises(AssertionError, match="was remembered"):
        suite_in(tmp_path, WITH_PARAMS.format(weight=0.499))()
    suite_in(tmp_path, WITH_PARAMS.format(weight=3.0))()  # No weight within 1 of 3 is below 2.
    assert not saved.exists()


def test_a_reader_never_sees_half_a_save(tmp_path):
    memory, result = Memory(tmp_path, "test_a[../b]", "box"), handmade.result()
    memory.keep(result)

    def use(_):
        memory.keep(result)
        return len(memory.recall(None).findings)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(use, range(12))) == {len(result.findings)}
    assert memory.path.parent == tmp_path


@pytest.mark.parametrize(
    "domain, options, message",
    [
        (jfuzz.domains.box(0, 1), {}, "takes a dict"),
        ({"y": jfuzz.domains.box(0, 1)}, {}, "has no parameter y"),
        ({"x": jfuzz.domains.box(0, 1)}, {"max_examples": 5}, "has no max_examples"),
    ],
)
def test_a_mistake_shows_when_the_test_is_collected(domain, options, message):
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.testing.fuzz(domain, **options)(lambda x: x)


def pytest_in(folder, *arguments):
    plugins = ["-p", "pytest_jfuzz", "-p", "xdist.plugin"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env |= {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    env.pop("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", None)
    command = [sys.executable, "-m", "pytest", "-q", *plugins, *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_under_pytest_with_its_options(tmp_path):
    counting = """
    def test_budget():
        result = testing.assert_no_findings(jnp.tanh, [0.0, 1.0], max_executions=64)
        assert result.executions == 256
    """
    suite_in(tmp_path, SUITE + textwrap.dedent(counting))
    first = pytest_in(tmp_path, "-n1", "--jfuzz-budget=4", "--jfuzz-cache=off")
    assert "1 failed, 2 passed" in first and "test_log[0]" in first
    assert not any(tmp_path.glob("cache/*"))
    assert "was remembered" in pytest_in(tmp_path, "-k", "test_log and 0", "--jfuzz-cache=on")
    assert any(tmp_path.glob("cache/*"))


@pytest.mark.slow
def test_the_plugin_imports_neither_jax_nor_jfuzz(tmp_path):
    source = "import sys\ndef test_it():\n    assert not {'jax', 'jfuzz', 'numpy'} & {*sys.modules}"
    (tmp_path / "test_plain.py").write_text(source)
    assert "1 passed" in pytest_in(tmp_path)
