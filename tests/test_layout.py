import ast
import collections
import graphlib
import pathlib
import re
import types

import pytest

import jfuzz

ROOT = pathlib.Path(__file__).parents[1]
PUBLIC = {name for name in jfuzz.__all__ if isinstance(vars(jfuzz).get(name), types.ModuleType)}


def imports_in(package):
    """Pairs of an importing and an imported file, each as the parts of its path in the package."""
    paths = {
        path.relative_to(package).with_suffix("").parts: path for path in package.rglob("*.py")
    }

    def file_of(name):
        """The longest start of a dotted name that is a module or a package."""
        starts = (name[:n] + end for n in range(len(name), -1, -1) for end in ((), ("__init__",)))
        return next(start for start in starts if start in paths)

    for file, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level = getattr(node, "level", 0)
                start = [package.name, *file[:-level]] if level else []
                for alias in node.names:
                    dotted = filter(None, [*start, getattr(node, "module", None), alias.name])
                    top, *name = ".".join(dotted).split(".")
                    if top == package.name:
                        yield file, file_of(tuple(name))


def require_no_cycle(package):
    """Among the files and folders of each folder, which also rules out any cycle of modules."""
    needs = collections.defaultdict(set)
    for file, imported in imports_in(package):
        if file != imported:
            fork = next(n for n, (a, b) in enumerate(zip(file, imported), 1) if a != b)
            needs["/".join(file[:fork])].add("/".join(imported[:fork]))
    graphlib.TopologicalSorter(needs).prepare()


def test_no_imports_form_a_cycle():
    require_no_cycle(ROOT / "jfuzz")


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    from p.a import x",
        "if TYPE_CHECKING:\n    import p.a.x",
        "from ..a.x import name",
        "from p.a import y",  # No cycle of modules, but one of folders.
    ],
)
def test_a_hidden_cycle_is_seen(source, tmp_path):
    files = {"__init__": "", "a/x": "from p.b import z", "a/y": "", "b/z": ""}
    for name, text in files.items():
        (tmp_path / "p" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "p" / f"{name}.py").write_text(text)
    require_no_cycle(tmp_path / "p")
    (tmp_path / "p/b/z.py").write_text(source)
    with pytest.raises(graphlib.CycleError):
        require_no_cycle(tmp_path / "p")


def test_the_imports_follow_the_layers_in_the_docs():
    table = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("## Layers")[2]
    rows = re.findall(r"^\| (`.*?) \|", table, re.M)
    depth = {name: n for n, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    pairs = [pair for pair in imports_in(ROOT / "jfuzz") if not pair[0][0].startswith("__")]
    assert {file[0] for file, _ in pairs} == set(depth)
    depth["__init__"] = depth["_cli"] + 0.5  # Only the command may use the package as users do.
    assert [(a, b) for a, b in pairs if a[0] != b[0] and depth[a[0]] >= depth[b[0]]] == []


def test_only_the_public_modules_lack_an_underscore():
    files = [p.relative_to(ROOT / "jfuzz").with_suffix("") for p in ROOT.glob("jfuzz/**/*.py")]
    names = {".".join(file.parts).removesuffix(".__init__") for file in files}
    assert {name for name in names if not re.search(r"(^|\.)_", name)} == PUBLIC


def test_every_public_name_is_in_the_reference_and_has_a_docstring():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    modules = [getattr(jfuzz, name) for name in jfuzz.__all__]
    for module in (jfuzz, *(m for m in modules if isinstance(m, types.ModuleType))):
        for name in module.__all__:
            assert re.search(rf"`(jfuzz\.)?{name}[`(]", page), name
            assert getattr(module, name).__doc__, name
