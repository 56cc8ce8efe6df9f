"""`on_host` with workers: deaths and hangs are findings, and no process is left."""

import importlib
import os
import signal
import subprocess
import sys
import threading
import time

import dying
import numpy as np
import pytest
from dying import dies

import jfuzz
from jfuzz import domains, objectives, on_host

SEEDS, BOX = np.zeros((1, 3), np.float32), domains.box(-1, 1)


def has_ended(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return not state.strip() or state.strip().startswith(b"Z")


@pytest.mark.parametrize(
    "x, kind, source",
    [
        ([1, 0, 0], "SIGABRT", "os.abort()"),
        ([0, 1, 0], "SIGSEGV", "ctypes.string_at(0)"),
        ([0, 0, 1], "timeout", "while x[2] > 0.9:"),
    ],
)
def test_a_fatal_call_names_its_line(x, kind, source):
    timeout = 0.2 if kind == "timeout" else None
    (found,) = jfuzz.explain(on_host(dies, workers=1, timeout=timeout), np.float32(x)).findings
    assert (found.site.primitive, found.site.source) == (kind, source)
    assert found.site.file == dying.__file__ and "in dies" in found.site.traceback


@pytest.mark.slow
def test_the_search_goes_on_after_deaths_and_loses_nothing(tmp_path):
    def rows(limit, x):
        (tmp_path / str(os.getpid())).touch()
        if (x[:, 0] > limit).any():
            os.abort()
        return np.log(x[:, 1] + limit)

    fn, call = on_host(rows, workers=2), {"params": 0.97, "batched": True}
    options = {"domain": BOX, "max_findings": 2, "strategy": jfuzz.strategies.uniform()}
    result = jfuzz.run(fn, SEEDS, **call, **options)
    found = {f.objective: np.asarray(f.input) for f in result.findings}
    assert found["crashes"][0] > 0.97 and not found["crashes"][1:].any()
    assert found["non_finite"][1] <= -0.97 and not result.unconfirmed
    assert len(jfuzz.replay(fn, result, **call).findings) == 2
    assert all(has_ended(path.name) for path in tmp_path.iterdir())


@pytest.mark.slow
def test_the_test_of_a_death_fails_and_lives():
    (found,) = jfuzz.explain(on_host(dies, workers=1), np.float32([1, 0, 0])).findings
    exec(found.as_test(), scope := {})
    with pytest.raises(AssertionError, match="SIGABRT"):
        scope["test_dies_crashes"]()


SIMULATOR = """
import os, sys
import numpy as np
import drag_laws

class Air: pass

drag_laws.LAWS[Air] = np.exp
NOISE, GAIN, UNSET = np.random.rand(), 1, object()

def simulate(x, option=UNSET):
    assert option is UNSET
    if x[0] < 0:
        sys.exit(2)
    return drag_laws.LAWS[type(Air())](x) * GAIN * drag_laws.SCALE + NOISE
"""


def test_a_worker_has_the_users_modules_and_errstate_as_they_are(tmp_path, monkeypatch):
    (tmp_path / "drag_laws.py").write_text("LAWS, SCALE = {}, 1")
    (tmp_path / "drag_simulator.py").write_text(SIMULATOR)
    monkeypatch.syspath_prepend(tmp_path)
    simulator = importlib.import_module("drag_simulator")
    simulator.GAIN, simulator.drag_laws.SCALE = 3, 5
    same = objectives.violates(lambda x, y: bool(y == simulator.simulate(x)))
    fn, seeds = on_host(simulator.simulate, workers=1), np.array([[1.0], [-1.0], [800.0]])
    with np.errstate(over="raise"), pytest.warns(jfuzz.HealthWarning, match="2 of 3 seeds"):
        result = jfuzz.run(fn, seeds, objective=same, max_findings=2)
    assert {f.site.primitive for f in result.findings} == {"SystemExit", "FloatingPointError"}


@pytest.mark.slow
def test_a_module_that_searches_as_it_is_imported_is_not_imported_again(tmp_path):
    (tmp_path / "eager.py").write_text(
        "import jfuzz\n"
        "def same(x): return x\n"
        "print(len(jfuzz.explain(jfuzz.on_host(same, workers=1), 1.0).findings))"
    )
    command = [sys.executable, "-c", "import eager"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).stdout.split() == [b"0"]


SCRIPT = """
import os, subprocess, sys
import numpy as np
import jfuzz

def waits(x):
    if x.any():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        print(os.getpid(), child.pid, flush=True)
        child.wait()

fn, crashes = jfuzz.on_host(waits, workers=1), jfuzz.objectives.crashes()
result = jfuzz.run(fn, np.zeros((1, 3)), domain=jfuzz.domains.box(-1, 1), objective=crashes)
print(result.stop_reason, len(result.findings))
"""


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_an_unguarded_script_leaves_no_process_when_it_is_ended(sent, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, script], **options) as process:
        pids = process.stdout.readline().split()
        os.killpg(process.pid, sent)
        printed = process.communicate(timeout=120)[0]
    assert printed == ("interrupted 0\n" if sent == signal.SIGINT else "")
    deadline = time.monotonic() + 60
    while not all(map(has_ended, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(pids) == 2 and all(map(has_ended, pids))


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize(
    "params, advice", [(threading.Lock(), "can't be sent"), (Unloadable(), "can't load")]
)
def test_what_a_worker_cannot_get_is_explained(params, advice):
    with pytest.raises(jfuzz.InputError, match=advice):
        fn = on_host(lambda params, x: x, workers=1)
        jfuzz.run(fn, SEEDS, params=params, domain=BOX, objective=objectives.crashes())
