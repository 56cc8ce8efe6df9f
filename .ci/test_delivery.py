"""What users follow must run: the docs, the notebooks, the benchmarks and the installed demo."""

import os
import pathlib
import re
import subprocess
import sys

import nbclient
import nbformat
import pytest

from benchmarks.__main__ import summaries

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def python(*arguments, cwd, **settings):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {"MPLBACKEND": "agg"} | settings
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def examples_in(page):
    """Blocks marked `py` are fragments, and are left out."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(examples_in(page))
    python("example.py", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.\w+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook_runs(path, tmp_path):
    notebook = nbformat.read(path, 4)
    nbclient.execute(notebook, cwd=tmp_path, extra_arguments=["--ip=127.0.0.1"])
    assert any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.parametrize("name", summaries())
def test_quick_benchmark_runs(name):
    assert python("-m", "benchmarks", name, "--quick", cwd=ROOT).count("\n") > 4


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_once_installed(source, tmp_path):
    package, target = f"git+file://{ROOT}", tmp_path / "installed"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", target, package, cwd=tmp_path)
    assert (target / "jfuzz" / "py.typed").exists()
    printed = python(target / "bin" / "jfuzz", "demo", cwd=tmp_path, PYTHONPATH=str(target))
    assert "a non-finite loss after" in printed and "installed/jfuzz/_cli/demo.py" in printed
