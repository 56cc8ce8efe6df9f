import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from jfuzz import domains, strategies
from jfuzz._engine import sizing
from jfuzz._engine.engine import Engine

SCRIPT = pathlib.Path(__file__).with_name("on_a_mesh.py")


@contextlib.contextmanager
def started(devices, *arguments):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    process = subprocess.Popen(
        [sys.executable, SCRIPT, *map(str, arguments)],
        env=os.environ | settings | {"JAX_ENABLE_COMPILATION_CACHE": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def output_of(devices, *arguments):
    with started(devices, *arguments) as process:
        out, errors = process.communicate()
    assert process.returncode == 0, errors
    return out


@pytest.mark.parametrize(
    "scenario", ["shares", pytest.param("sharded_params", marks=pytest.mark.slow)]
)
def test_on_four_devices(scenario):
    assert output_of(4, scenario) == ""


def saved_so_far(directory):
    with contextlib.suppress(jfuzz.InputError):
        if (directory / "checkpoint.npz").exists():
            return jfuzz.load(directory)


def has_a_loopback_name():
    with contextlib.suppress(OSError):
        return socket.gethostbyname(socket.gethostname()) == "127.0.0.1"


@pytest.mark.skipif(not has_a_loopback_name(), reason="Gloo listens on the host name's address")
@pytest.mark.slow
def test_two_processes_agree_and_their_campaign_outlives_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    directory = tmp_path / "campaign"
    with (
        started(2, "together", port, 0, directory) as leader,
        started(2, "together", port, 1, directory) as follower,
    ):
        while not ((saved := saved_so_far(directory)) and saved.findings):
            for process in (leader, follower):
                assert process.poll() is None, process.stderr.read()
            time.sleep(0.5)
        follower.kill()
        (out, errors), (other_out, other_errors) = leader.communicate(), follower.communicate()
    assert leader.returncode != 0
    results = [line for line in (out + other_out).splitlines() if line.startswith("{")]
    assert results[0] == results[1] and len(json.loads(results[0])["found"]) == 1
    assert "inputs" in errors and "inputs" not in other_errors  # The progress bar.

    saved = jfuzz.load(directory)
    after = json.loads(output_of(3, "resumed", directory, saved.executions + 9600))
    assert after["found"][0][0] == saved.findings[0].execution and not after["warnings"]
    assert 9500 < after["executions"] - saved.executions <= 9600
    assert after["kept"] > 64


def test_default_sizes_back_off_to_what_the_compiled_step_needs(monkeypatch):
    def hungry(x):
        return jnp.sort(jnp.sin(x[:, None] * jnp.arange(2048.0)).ravel())[5]

    def batch(**options):
        options |= {"domain": domains.box(0, 1), "strategy": strategies.uniform()}
        return jfuzz.run(hungry, np.zeros((1, 2)), max_executions=1021, **options).executions

    monkeypatch.setattr(sizing, "device_memory", lambda: 2**20)
    assert 1021 - 64 <= batch() < 1021
    with pytest.raises(jfuzz.InputError, match="batch_size=1021"):
        batch(batch_size=1021)


def test_default_sizes_back_off_when_memory_runs_out(monkeypatch):
    start, tried = Engine.start, []

    def scarce(self, execute, key, seeds, regions, width, capacity):
        tried.append(width)
        if width > 512:
            raise ValueError("RESOURCE_EXHAUSTED: Out of memory")
        return start(self, execute, key, seeds, regions, width, capacity)

    monkeypatch.setattr(Engine, "start", scarce)
    options = {"domain": domains.box(0, 1), "strategy": strategies.uniform()}
    assert jfuzz.run(jnp.sin, np.zeros((1, 2)), max_executions=4096, **options).executions == 4096
    assert tried == [1024, 512]
    assert jfuzz.Fuzzer(jnp.sin, **options).init(0, np.zeros((1, 2))).width == 512


@pytest.mark.slow
def test_sharded_steps_as_people_write_them():
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "pytest", SCRIPT.with_name("sharded_steps.py")]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
