import json
import pathlib
import subprocess
import sys

import handmade
import jax.numpy as jnp
import pytest

import jfuzz
from jfuzz._cli import main

VERSION_1 = pathlib.Path(__file__).parent / "data" / "campaign_v1"
MODEL = """
import jax.numpy as jnp
import jfuzz

print("loading the model")
def risk(x): return jnp.sqrt(x[1] - x[0])
def mended(x): return jnp.sqrt(jnp.abs(x[1] - x[0]))
def small(x, y): return y < 1
def weights(): return {"w": 2.0}
DOMAIN = jfuzz.domains.ball(3)
"""
RUN = "run shell_model:risk --seeds seeds.csv"


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    """Runs a command line in a small project, and gives (exit code, stdout, stderr)."""
    (tmp_path / "shell_model.py").write_text(MODEL)
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    (tmp_path / "seeds.csv").write_text("debt;income\n1,5;4\n3;3,5\n0;2\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    yield run
    sys.modules.pop("shell_model", None)


@pytest.fixture
def calls(monkeypatch):
    """Stands in for the search, and records its options."""
    seen = []
    monkeypatch.setattr(jfuzz, "run", lambda *args, **kw: seen.append(kw) or handmade.result())
    return seen


def test_explain_takes_a_whole_file_or_one_row(shell):
    pathlib.Path("batch.csv").write_text("debt,income\n1.5,4\n3,2.5\n,2\n1,\n")
    assert shell("explain shell_model:risk --seeds batch.csv")[0] == 0
    code, out, _ = shell("explain shell_model:risk --input batch.csv --row 1")
    assert (code, "sqrt at shell_model.py:6" in out) == (1, True)
    code, out, _ = shell("explain jax.numpy:sum --input batch.csv --json")
    assert (code, json.loads(out)["findings"][0]["input"][2:]) == (1, [["nan", 2], [1, "nan"]])
    code, _, err = shell("explain shell_model:risk --seeds batch.csv --row 4")
    assert (code, "has no row 4" in err) == (2, True)


def test_run_show_and_replay(shell):
    code, out, err = shell(f"{RUN} --strategy uniform --max-findings 1 --save-to night --json")
    (finding,) = json.loads(out)["findings"]
    assert (code, "loading the model" in err) == (1, True)
    assert finding["input"][0] > finding["input"][1]
    assert finding["feature_names"] == ["debt", "income"]

    code, out, _ = shell("show night --html report.html")
    assert (code, "sqrt at shell_model.py:6" in out) == (1, True)
    assert "sqrt at shell_model.py:6" in pathlib.Path("report.html").read_text()

    assert shell("replay shell_model.py:risk night")[0] == 1
    code, out, _ = shell("replay shell_model:mended night")
    assert (code, out.startswith("mended fails on none")) == (0, True)


@pytest.mark.parametrize(
    "flags, domain",
    [
        ("", "None"),
        ("--box -1e3 5 --step 0.5", "box(-1000, 5, step=0.5)"),
        ("--per-element", "from_seeds(per_element=True)"),
        ("--ball 0.1 --norm 2 --box 0 9", "ball(0.1, norm=2, within=box(0, 9))"),
        ("--ball 0", "ball(0)"),
        ("--relative 0.2 --step 0.01", "relative(0.2, step=0.01)"),
        ("--domain shell_model:DOMAIN", "ball(3)"),
        ("--domain simplex", "simplex()"),
        ("--tokens 99 --keep 0 2 --max-changes 3", "tokens(99, keep=(0, 2), max_changes=3)"),
    ],
)
def test_flags_make_the_domain(shell, calls, flags, domain):
    assert shell(f"{RUN} {flags}")[0] == 0
    assert repr(calls[0]["domain"]) == domain


def test_flags_make_the_objectives_params_and_budget(shell, calls):
    shell(
        f"{RUN} --objective non_finite_grad --violates shell_model:small --atol 0.5 "
        "--differs-from jax.numpy:sum --params shell_model:weights() --max-executions 1e6"
    )
    (options,) = calls
    names = [objective.name for objective in options["objective"]]
    assert names == ["non_finite_grad", "violates", "differs_from"]
    assert options["objective"][2].options == {
        "reference": jnp.sum,
        "atol": 0.5,
        "rtol": 1e-3,
        "gradient": False,
    }
    assert (options["params"], options["max_executions"]) == ({"w": 2.0}, 1_000_000)


@pytest.mark.parametrize(
    "line, message",
    [
        ("", "required"),
        ("run shell_model --seeds seeds.csv", "must have the form module:name"),
        ("run absent:f --seeds seeds.csv", "no module 'absent'"),
        ("run absent.py:f --seeds seeds.csv", "no file absent.py"),
        ("run shell_model:absent --seeds seeds.csv", "has no 'absent'"),
        ("run broken:f --seeds seeds.csv", "ZeroDivisionError"),
        ("run script:f --seeds seeds.csv", "ends the program"),
        ("run shell_model:risk --seeds seeds.xlsx", ".npy, .npz or .csv"),
        (f"{RUN} --objective nan", "--objective takes"),
        (f"{RUN} --atol 1", "--differs-from"),
        (f"{RUN} --step 1", "--step needs"),
        (f"{RUN} --keep 0", "go with --tokens"),
        (f"{RUN} --max-iterations 5", "has no while_loop"),
        (f"{RUN} --box 0 1 --per-element", "Choose one"),
        (f"{RUN} --box 0 1", "outside the domain"),
        (f"{RUN} --params shell_model:weights", "weights()"),
        (f"{RUN} --max-executions 2.5", "invalid count"),
        (f"{RUN} --html seeds.csv", "ends in .html"),
        ("show .", "no campaign"),
    ],
)
def test_a_mistake_exits_with_2_and_says_what_it_was(shell, line, message):
    code, out, err = shell(line)
    assert (code, out) == (2, "")
    assert message in err


def test_a_dtype_names_a_copy_of_the_function(shell, calls):
    shell(f"{RUN} --differs-from float16 --label-differs-from float64")
    half, double = (objective.reference for objective in calls[0]["objective"])
    assert half(jnp.array([0, 1e5])) == jnp.inf and double(jnp.array([0, 4.0])) == 2


def test_neither_a_crash_nor_an_interruption_looks_like_a_verdict(shell, monkeypatch):
    monkeypatch.setattr(jfuzz, "run", lambda *args, **kw: 1 / 0)
    assert shell(RUN)[0] == 3
    monkeypatch.setattr(
        jfuzz, "run", lambda *args, **kw: handmade.result(stop_reason="interrupted")
    )
    assert shell(RUN)[0] == 130


def test_python_dash_m():
    done = subprocess.run([sys.executable, "-m", "jfuzz", "show", VERSION_1], capture_output=True)
    assert (done.returncode, done.stdout[:17]) == (1, b"1 finding in loss")
