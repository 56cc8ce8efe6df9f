"""`jfuzz compiler` catches planted faults, reduces them, and goes on."""

import json
import pathlib
import subprocess
import sys

import pytest

from jfuzz._cli import main
from jfuzz._jaxtest.generate import generate, vocabulary

PLANTED = str(pathlib.Path(__file__).with_name("planted_compiler_faults.py"))
HARMLESS = ["subtract", "negative", "tanh"]


def key_with_fault_in_first_program(operation):
    """The second program is free of it, to show that the campaign goes on."""
    operations = vocabulary([*HARMLESS, operation])
    for key in range(10_000):
        first, second = (generate(key, n, operations) for n in (0, 1))
        plain = all(
            case.sizes == (3, 4) and {v.dtype for v in case.program.inputs} == {"float32"}
            for case in (first, second)
        )
        once = first.program.operations()[1:-1].count(operation) == 1
        if plain and once and operation not in second.program.operations():
            return key


def campaign(operation, directory, *flags):
    key = key_with_fault_in_first_program(operation)
    words = f"compiler --key {key} --operations {operation} {' '.join(HARMLESS)}".split()
    code = main([*words, "--preload", PLANTED, "--save-to", str(directory), *flags])
    summary = json.loads((directory / "summary.json").read_text())
    (report,) = summary["reports"]
    assert code == 1 and report["confirmed"] and report["program"] == 0
    assert report["operations"] == [operation] and report["operations_before"] >= 5
    assert len((directory / "program_0.py").read_text().splitlines()) < 45
    return summary, report


def test_a_campaign_that_checks_nothing_does_not_pass():
    assert main(["compiler", "--max-seconds", "1e-9"]) == 4


@pytest.mark.parametrize(
    ("operation", "check"),
    [
        ("expm1", "numpy"),
        ("sinh", "jit"),
        pytest.param("floor", "vmap", marks=pytest.mark.slow),
        pytest.param("flip", "derivative", marks=pytest.mark.slow),
        pytest.param("arctan", "slope", marks=pytest.mark.slow),
    ],
)
def test_wrong_rules_are_caught_and_reduced(operation, check, tmp_path):
    _, report = campaign(operation, tmp_path, "--programs", "1")
    assert (report["kind"], report["check"]) == ("mismatch", check)
    # The script failed alone, or it wouldn't be confirmed. With JAX as it is, it passes.
    healthy = [line for line in report["script"].splitlines() if "runpy" not in line]
    exec("\n".join(line for line in healthy if "jax.config" not in line), {})


def test_a_worker_that_aborts_is_a_finding(tmp_path, capsys):
    summary, report = campaign("ceil", tmp_path, "--programs", "2")
    assert (report["kind"], report["check"]) == ("crash", "jit")
    assert "planted_compiler_faults.py" in report["log"]
    assert summary["checks"]["vmap (cpu)"] == 1
    assert "jnp.ceil" in capsys.readouterr().out
    alone = subprocess.run([sys.executable, tmp_path / "program_0.py"], capture_output=True)
    assert alone.returncode not in (0, 1)


@pytest.mark.slow
def test_a_worker_that_hangs_is_a_finding(tmp_path):
    summary, report = campaign("cbrt", tmp_path, "--programs", "2", "--timeout", "3")
    assert (report["kind"], report["check"]) == ("hang", "op_by_op")
    assert summary["checks"]["vmap (cpu)"] == 1


def test_jax_as_it_is_passes(capsys):
    assert main("compiler --programs 2 --workers 2 --json".split()) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["programs"], summary["finite"], summary["reports"]) == (2, 2, [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--programs 0", "--programs must be above 0"),
        ("--timeout nan", "--timeout must be above 0"),
        ("--first -1", "numbered from 0"),
        ("--operations sine", "no operation 'sine'"),
        ("--preload no_such_module", "no module 'no_such_module'"),
        (f"--save-to {pathlib.Path(__file__).parent}", "isn't empty"),
    ],
)
def test_bad_flags_are_refused(flags, message, capsys):
    assert main(["compiler", *flags.split(maxsplit=1)]) == 2
    assert message in capsys.readouterr().err
