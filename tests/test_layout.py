import ast
import pathlib
import re
import types

import jfuzz

ROOT = pathlib.Path(__file__).parents[1]


def imported_at_the_top(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jfuzz."):
            yield node.module.split(".")[1]
        elif isinstance(node, ast.ImportFrom) and node.module == "jfuzz":
            yield from (alias.name for alias in node.names)


def test_the_imports_follow_the_layers_in_the_docs():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2]
    rows = re.findall(r"^\| (`.*?) \|", table, re.M)
    depth = {name: n for n, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    seen = set()
    for path in (ROOT / "jfuzz").rglob("*.py"):
        module = path.relative_to(ROOT / "jfuzz").parts[0].removesuffix(".py")
        if not module.startswith("__"):
            seen.add(module)
            assert [m for m in imported_at_the_top(path) if depth[m] < depth[module]] == [], path
    assert seen == set(depth)


def test_every_public_name_is_in_the_reference_and_has_a_docstring():
    page = (ROOT / "docs/reference.md").read_text()
    modules = [getattr(jfuzz, name) for name in jfuzz.__all__]
    for module in (jfuzz, *(m for m in modules if isinstance(m, types.ModuleType))):
        for name in module.__all__:
            assert re.search(rf"`(jfuzz\.)?{name}[`(]", page), name
            assert getattr(module, name).__doc__, name
