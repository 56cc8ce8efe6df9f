"""`pytest --jfuzz`, run as a user does on small projects."""

import json
import os
import pathlib
import re
import subprocess
import sys
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

ROOT = pathlib.Path(__file__).parents[1]
IMPORTS = "import jax\nimport jax.numpy as jnp\nimport numpy as np\nimport pytest\n"


class Run(NamedTuple):
    code: int
    printed: str
    outcomes: dict[str, str]  # Of each search: "passed", "failure" or "skipped".
    messages: dict[str, str]
    broken: list[str]  # The project's own tests that didn't pass.


def pytest_in(folder, *flags, **files):
    for name, source in files.items():
        (folder / f"{name}.py").write_text(IMPORTS + source, encoding="utf-8")
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-B", "-m", "pytest", "-p", "pytest_jfuzz", "-p", "xdist.plugin"]
    (xml := folder / "report.xml").unlink(missing_ok=True)
    command += ["-q", f"--junitxml={xml}", *flags]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    run = Run(done.returncode, done.stdout + done.stderr, {}, {}, [])
    for case in ElementTree.parse(xml).iter("testcase") if xml.exists() else ():
        name = case.get("name", "").removeprefix("mylib.")
        if case.get("classname") == "jfuzz":
            run.outcomes[name] = case[0].tag if len(case) else "passed"
            run.messages[name] = case[0].text if len(case) else ""
        elif len(case):
            run.broken.append(name)
    return run


LIBRARY = """
from jax.nn import relu  # Not its own.

def distance(a, b):
    return jnp.sqrt(jnp.sum((a - b) ** 2))

def log_odds(p, *, scale=1.0):
    return scale * jnp.log(p / (1 - p))

def unused(x):
    return x

def save(path, x):
    path.write_text(path.read_text() + str(x))

def positive(x):
    return x if x[0] > 0 else -x

def half(number):
    return jnp.float32(number / 2)
"""
LIBRARY_TESTS = """
import mylib
from mylib import distance

jitted = jax.jit(distance)

def test_distance():
    assert jitted(jnp.array([3.0, 0.5]), jnp.array([0.0, 4.5])) == 5

@pytest.mark.parametrize("p", [0.00123, 0.99999])
def test_log_odds(p):
    assert jnp.isfinite(mylib.log_odds(jnp.full(2, p), scale=2.0)).all()

def test_invalid_inputs():
    assert jnp.isnan(mylib.log_odds(jnp.full(2, 7.0), scale=2.0)).all()

def test_the_rest(request):
    (path := request.path.with_name("saved")).write_text("")
    mylib.save(path, jnp.arange(2))
    assert mylib.positive(jnp.array([-1.0, 2.0]))[0] == 1 and mylib.half(3.0) == 1.5
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    return folder, pytest_in(folder, "--jfuzz=mylib", mylib=LIBRARY, test_it=LIBRARY_TESTS)


def test_each_function_that_is_called_becomes_a_test(project):
    _, run = project
    skipped = dict.fromkeys(["save", "positive", "half"], "skipped")
    assert run.outcomes == {"distance": "failure", "log_odds": "passed", **skipped}
    assert run.code == 1 and not run.broken


def test_a_finding_names_the_line_and_the_assumed_domain(project):
    report = project[1].messages["distance"]
    assert "non_finite_grad: sqrt at mylib.py:9" in report
    assert "a: Annotated[jax.Array, domains.box(0.5, 3)]" in report
    assert "b: Annotated[jax.Array, domains.box(0, 4.5)]" in report


def test_what_was_not_searched_is_listed_with_the_reason(project):
    folder, run = project
    for reason, name in [
        ("never called", "unused"),
        ("returns no JAX array", "save"),
        ("Python control flow", "positive"),
        ("passes it no array", "half"),
    ]:
        assert re.search(rf"{reason}.*\n +mylib.{name}\n", run.printed)
    assert "relu" not in run.printed and (folder / "saved").read_text() == "[0 1]"


@pytest.mark.slow
def test_xdist_gives_the_same_verdicts(project):
    folder, alone = project
    shared = pytest_in(folder, "--jfuzz=mylib", "-n2", "--dist=worksteal")
    assert (shared.code, shared.outcomes, shared.messages) == (1, alone.outcomes, alone.messages)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, code, message",
    [
        (["--jfuzz=mylob"], 4, "There is no module 'mylob'"),
        (["--jfuzz=test_nothing"], 4, "has no public function"),
        (["--jfuzz-accept"], 4, "needs the module too"),
        (["--jfuzz=mylib"], 1, "No function of mylib was searched"),
    ],
)
def test_a_run_that_checks_nothing_does_not_pass(flags, code, message, tmp_path):
    files = {"mylib": LIBRARY, "test_nothing": "", "test_it": "def test_it(): pass"}
    run = pytest_in(tmp_path, *flags, **files)
    assert run.code == code and message in run.printed


TRANSFORMED = """
import mylib

x = jnp.array([-1.0, 2.0])

def test_vmap_of_many_rows():
    jax.vmap(jax.jit(mylib.rows))(jnp.linspace(-3, 5, 100_000))

def test_grad():
    assert jax.grad(jax.checkpoint(mylib.total))(x)[1] == 4

def test_transposed():
    assert jax.linear_transpose(mylib.double, x)(x)[0][1] == 4

def test_donated_and_lowered():
    assert mylib.step(x + 0)[1] == 3 and mylib.step.lower(x).as_text()

def test_method():
    with jax.enable_x64(True):
        mylib.Scale(jnp.array([-2.0, 3.0])).undo(jnp.ones(2))

def test_key():
    with jax.debug_key_reuse(True):
        jax.jit(mylib.noise)(jax.random.key(0))

def test_searches_are_not_recorded():
    import jfuzz
    jfuzz.run(mylib.double, x[None], max_executions=64)
"""
TRANSFORMED_LIBRARY = """
import functools
from typing import NamedTuple

def rows(x):
    return 1 / x

def total(x):
    return jnp.sum(x * x)

def double(x):
    return 2 * x

@functools.partial(jax.jit, donate_argnums=0)
def step(x):
    return x + 1

def noise(key):
    return jax.random.uniform(key)

class Scale(NamedTuple):
    factor: jax.Array

    def undo(self, y):
        return y / self.factor
"""


@pytest.mark.slow
def test_calls_are_kept_under_transformations(tmp_path):
    run = pytest_in(tmp_path, "--jfuzz=mylib", mylib=TRANSFORMED_LIBRARY, test_it=TRANSFORMED)
    failed = dict.fromkeys(["rows", "Scale.undo"], "failure")
    assert run.outcomes == dict.fromkeys(["total", "step", "noise"], "passed") | failed
    assert not run.broken
    assert "box(-3, 5)" in run.messages["rows"]
    assert "{'factor': domains.box(-2, 3)}" in run.messages["Scale.undo"]


# Each is finite only where its argument has the structure, and is NaN just outside.
STRUCTURED = {
    "probabilities": ("jnp.log(1e-3 - abs(x.sum(-1) - 1))", "[[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]]"),
    "unit": ("jnp.log(1e-3 - abs((x * x).sum() - 1))", "[0.6, -0.8]"),
    "rotation": ("jnp.log(jnp.linalg.det(x) - 0.9)", "[[0.6, -0.8], [0.8, 0.6]]"),
    "symmetric": ("jnp.log(1e-3 - abs(x[0, 1] - x[1, 0]))", "[[1.0, 3.0], [3.0, -2.0]]"),
    "covariance": ("jnp.linalg.cholesky(x)", "[[2.0, -1.0], [-1.0, 3.0]]"),
    "factor": ("jnp.log(jnp.diag(x)) + jnp.sqrt(1e-9 - x[0, 1])", "[[2.0, 0.0], [-1.0, 3.0]]"),
    "one_hot": ("jnp.where(x == 0, 0, x * jnp.log(x)) / x.sum()", "[0.0, 1.0, 0.0]"),
    "mask": ("1 / x.sum()", "[True, False, True]"),
    "label": ("jnp.arange(4.0)[x]", "[0, 3, 1]"),
}


@pytest.mark.slow
def test_what_held_in_every_call_is_kept(tmp_path):
    library = "".join(
        f"def {name}(x, w):\n    return w.sum() * ({body})\n"
        for name, (body, _) in STRUCTURED.items()
    )
    tests = "import mylib\ndef test_all():\n" + "".join(
        f"    mylib.{name}(jnp.array({x}), jnp.array([2.0, 3.0]))\n"
        for name, (_, x) in STRUCTURED.items()
    )
    run = pytest_in(tmp_path, "--jfuzz=mylib", "--jfuzz-budget=0.25", mylib=library, test_it=tests)
    assert run.outcomes == dict.fromkeys(STRUCTURED, "passed"), run.printed


PROBABILISTIC = """
def divergence(log_p, targets):
    return (targets * (jnp.where(targets == 0, 0, jnp.log(targets)) - log_p)).sum()

def log_prob(x):
    return jnp.where(x[0] > 0, -x[0], -jnp.inf)

def log_probs(logits, exact):
    return jax.nn.log_softmax(logits) if exact else jnp.log(jax.nn.softmax(logits))
"""
PROBABILISTIC_TESTS = """
import mylib

def test_all():
    mylib.divergence(jnp.array([-1.0, -2.0]), jnp.array([0.25, 0.75]))
    mylib.log_prob(jnp.array([1.0, -1.0]))
    for exact in [True, True, False]:
        mylib.log_probs(jnp.array([-60.0, 0.0]), exact)
        mylib.log_probs(jnp.array([60.0, 0.0]), exact)
"""


@pytest.mark.slow
def test_labels_and_impossible_outcomes_are_no_faults_but_underflow_is(tmp_path):
    run = pytest_in(tmp_path, "--jfuzz=mylib", mylib=PROBABILISTIC, test_it=PROBABILISTIC_TESTS)
    assert run.outcomes == {"divergence": "passed", "log_prob": "passed", "log_probs": "failure"}
    assert "# exact is False" in run.messages["log_probs"]


ANNOTATED = """
from typing import Annotated
from jaxtyping import Float, Int
from jfuzz import domains

def softplus(x: Annotated[jax.Array, domains.box(50, 100)]):
    return jnp.log(1 + jnp.exp(x))

def inverse(x: "Annotated[jax.Array, domains.box(1, 2)]", by: Annotated[float, domains.box(1, 3)]):
    return 1 / x / by

def variance(x: Float[jax.Array, "n"]):
    return ((x - x.mean()) ** 2).sum() / (len(x) - 1)

def pick(x: Float[jax.Array, "classes"], label: Int[jax.Array, ""]):
    return x[label]

def misfit(x: Annotated[jax.Array, domains.rotations()]):
    return x
"""
ANNOTATED_TESTS = """
import mylib

def test_all():
    x = jnp.array([-1.0, 2.0, 4.0])
    mylib.softplus(x), mylib.inverse(x, 2.0), mylib.variance(x), mylib.misfit(x)
    mylib.pick(x, jnp.int32(2))
"""


@pytest.mark.slow
def test_annotations_settle_arguments_and_let_axes_vary(tmp_path):
    pytest.importorskip("jaxtyping")
    flags = "--jfuzz=mylib", "--jfuzz-budget=0.125"
    run = pytest_in(tmp_path, *flags, mylib=ANNOTATED, test_it=ANNOTATED_TESTS)
    failed = dict.fromkeys(["softplus", "variance", "misfit"], "failure")
    assert run.outcomes == {"inverse": "passed", "pick": "passed", **failed}, run.printed
    assert "non_finite: exp" in run.messages["softplus"]
    assert "failed at n=1" in run.messages["variance"]
    assert "The annotation of x doesn't fit" in run.messages["misfit"]


FAULTY = 'def f(x):\n    y = 1 / x[0]  # "é"\n    return y\n'


@pytest.mark.slow
def test_accepted_findings(tmp_path):
    def checked(source, *flags):
        tests = "import mylib\ndef test_f():\n    mylib.f(jnp.array([2.0, 3.0, -1.0]))"
        return pytest_in(tmp_path, "--jfuzz=mylib", *flags, mylib=source, test_it=tests)

    path = tmp_path / "jfuzz-accepted.json"
    others = {"other.g": [{"fails": "non_finite", "line": "1 / x", "why": "It has a pole."}]}
    path.write_text(json.dumps(others))
    assert checked(FAULTY, "--jfuzz-accept").code == 0
    entry = {"fails": "non_finite", "operation": "div", "line": 'y = 1 / x[0]  # "é"'}
    assert json.loads(path.read_bytes()) == {"mylib.f": [entry], **others}

    moved = checked("\n\n" + FAULTY.replace("return y", "return y + 1 / x[1]"))
    assert moved.code == 1 and "1 / x[1]" in moved.messages["f"]
    assert "1 / x[0]" not in moved.messages["f"] and "gone" not in moved.printed

    mended = checked(FAULTY.replace("1 / x[0]", "x[0]"))
    assert mended.code == 0 and "gone: non_finite, div in: y = 1 / x[0]" in mended.printed

    path.write_text("<<<<<<< HEAD")
    damaged = checked(FAULTY, "--jfuzz-accept")
    assert damaged.code == 4 and "can't be read" in damaged.printed
    assert path.read_text() == "<<<<<<< HEAD"


METHODS = """
from flax import nnx

class Layer(nnx.Module):
    def __init__(self):
        self.kept = nnx.BatchStat(jnp.ones(3))

    @staticmethod
    def inverse(x):
        return 1 / x

    @classmethod
    def root(cls, x):
        return jnp.sqrt(x**2)

    def keep(self, x):
        self.kept[...] = 1 / x
        return x

def log_widths(edges):
    return jnp.log(jnp.diff(edges))
"""
METHODS_TESTS = """
from mylib import Layer, log_widths

def test_all():
    x = jnp.array([2.0, -1.0, 3.0])
    Layer.inverse(x), Layer().root(x), Layer().keep(x), log_widths(jnp.array([1.0, 2.0, 4.0]))
"""


@pytest.mark.slow
def test_static_methods_and_written_state_are_searched_and_edges_keep_their_order(tmp_path):
    run = pytest_in(tmp_path, "--jfuzz=mylib", mylib=METHODS, test_it=METHODS_TESTS)
    failing = dict.fromkeys(["Layer.inverse", "Layer.root", "Layer.keep"], "failure")
    assert run.outcomes == {**failing, "log_widths": "passed"} and not run.broken
