"""`pytest --jfuzz=MODULE`: the tests run first, and then a search of each function that they call.

Under xdist the workers record and the controller searches, since only it has all the calls.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import pathlib
import sys
import textwrap
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, NamedTuple

import pytest

from jfuzz._core.types import InputError
from jfuzz._frontends.imports import import_module
from jfuzz._modules.recording import Function, Recorder, public_functions
from jfuzz._modules.searching import Searched, Unsearchable, search
from jfuzz._results import health
from jfuzz._results.fields import FindingFields
from jfuzz._results.report import outline, text

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter  # pytest exports it from 8.4 on.
    from xdist.workermanage import WorkerController

ACCEPTED = "jfuzz-accepted.json"
# The lengths of an annotated axis are jfuzz's guess, so a function may well refuse some.
_ONLY_NOTED = {health.SHAPES_REFUSED, health.SHAPES_SKIPPED}
_WIDTH = 100
Entries = list[dict[str, str]]


class Fault(NamedTuple):
    """What makes a finding the same one after its line has moved. A warning has only a name."""

    fails: str
    operation: str = ""
    line: str = ""

    @classmethod
    def of(cls, finding: FindingFields | str) -> Fault:
        if isinstance(finding, str):
            return cls(finding)
        site = finding.site
        return cls(finding.objective, *(site.primitive, site.source) if site else ())

    @classmethod
    def read(cls, entry: dict[str, str]) -> Fault:
        return cls(entry["fails"], entry.get("operation", ""), entry.get("line", ""))

    def __str__(self) -> str:
        return self.fails + (f", {self.operation} in: {self.line}" if self.operation else "")


class SearchItem(pytest.Item):
    check: Callable[[], None]

    def runtest(self) -> None:
        self.check()

    def reportinfo(self) -> tuple[pathlib.Path, int, str]:
        return self.path, 0, f"jfuzz: {self.name}"


class ModuleCheck:
    """The plugin of one pytest run."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.path = config, config.rootpath / ACCEPTED
        try:
            self.accepted = _read_accepted(self.path)
            self.modules = {name: _functions_of(name) for name in config.option.jfuzz}
        except InputError as error:
            raise pytest.UsageError(f"--jfuzz: {error}") from error
        # A function that has several names is searched under the first.
        named = sorted((f for some in self.modules.values() for f in some), key=lambda f: f.name)
        self.functions = {id(function.original): function for function in reversed(named)}
        self.recorder = Recorder([*self.functions.values()])
        config.add_cleanup(self.recorder.stop)
        self.searched: set[int] = set()  # Keys of `functions`.
        self.summary: dict[str, list[str]] = {}

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.recorder.begin(nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        outcome = yield
        self.recorder.stop()
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["jfuzz"] = sys.path, self.recorder.packed()
        elif not (self.config.option.collectonly or self.config.option.setuponly):
            self._search_all(session)
        return outcome

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: WorkerController) -> None:
        if hasattr(node, "workeroutput") and "jfuzz" in node.workeroutput:  # It may have crashed.
            folders, packed = node.workeroutput["jfuzz"]
            # An argument's class may be defined in a test's file, which only workers import.
            sys.path += [folder for folder in folders if folder not in sys.path]
            self.recorder.stop()
            self.recorder.merge(packed)

    def _search_all(self, session: pytest.Session) -> None:
        called = []
        for function in reversed(self.functions.values()):
            if self.recorder.records[function.name].is_empty:
                self._note("never called", function.name)
            else:
                called.append(function)
        session.testscollected += len(called)
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line("")  # It has ended its line of progress at 100 %.
        for function in called:
            self._run(session, function.name, functools.partial(self._check, function))
        for module, functions in self.modules.items():
            if self.searched.isdisjoint(id(function.original) for function in functions):
                session.testscollected += 1
                message = f"No function of {module} was searched. The summary says why."
                self._run(session, module, functools.partial(pytest.fail, message, pytrace=False))
            public = {function.name for function in functions}
            for name in [*self.accepted]:
                if name not in public and _was_in(module, name):
                    self._settle(name, [])

    def _run(self, session: pytest.Session, name: str, check: Callable[[], None]) -> None:
        item = SearchItem.from_parent(session, name=name, nodeid=f"jfuzz::{name}")
        item.check = check
        self.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)

    def _check(self, function: Function) -> None:
        name, record = function.name, self.recorder.records[function.name]
        try:
            if not record.calls:
                raise Unsearchable("; ".join(sorted(record.reasons)))
            searches, left_out = search(function, record.calls)
        except Unsearchable as reason:
            self._note(f"not searched: {reason}", name)
            pytest.skip(f"{name} wasn't searched: {reason}")
        except InputError as error:
            raise pytest.fail.Exception(f"{name}: {error}", pytrace=False) from None
        self.searched.add(id(function.original))
        warnings = [warning for searched in searches for warning in searched.result.warnings]
        for note in left_out + [w for w in warnings if health.name_of(w) in _ONLY_NOTED]:
            self._note(f"searched in part: {note}", name)
        found: list[FindingFields | str] = [*_distinct(searches)]
        found += sorted(set(health.unchecked(warnings)) - _ONLY_NOTED)
        if new := list(itertools.compress(found, self._settle(name, [*map(Fault.of, found)]))):
            reports = [_report(searched, new) for searched in searches]
            pytest.fail("\n\n".join(filter(None, reports)), pytrace=False)

    def _settle(self, name: str, faults: list[Fault]) -> list[bool]:
        """Whether each is new. An entry accepts one fault, so a copy of its line is new."""
        gone, kept, are_new = list(self.accepted.get(name, [])), [], []
        for fault in faults:
            entry = next((entry for entry in gone if Fault.read(entry) == fault), None)
            if entry:
                gone.remove(entry)
            if entry or self.config.option.jfuzz_accept:
                kept.append(entry or {key: part for key, part in fault._asdict().items() if part})
                self._note("accepted", name)
            are_new.append(not (entry or self.config.option.jfuzz_accept))
        for entry in gone:
            self._note(f"accepted, but gone: {Fault.read(entry)}", name)
        if self.config.option.jfuzz_accept:
            self.accepted[name] = sorted(kept, key=Fault.read)
            _write_accepted(self.path, self.accepted)
        return are_new

    def _note(self, heading: str, name: str) -> None:
        if name not in self.summary.setdefault(heading, []):
            self.summary[heading].append(name)

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if not (self.summary or self.searched):
            return
        terminalreporter.section("jfuzz")
        terminalreporter.line(f"Searched {len(self.searched)} of {len(self.functions)} functions.")
        for heading, names in sorted(self.summary.items()):
            terminalreporter.line(heading)
            terminalreporter.line(textwrap.indent(textwrap.fill(", ".join(names), _WIDTH), "    "))
        if self.config.option.jfuzz_accept:
            terminalreporter.line(f"Today's findings are in {self.path}. Commit that file.")
        elif any(heading.startswith("accepted, but gone") for heading in self.summary):
            terminalreporter.line(f"Run with --jfuzz-accept to drop what is gone from {ACCEPTED}.")


def _functions_of(module: str) -> list[Function]:
    if functions := list(public_functions(import_module(module))):
        return functions
    raise InputError(
        f"{module} has no public function. If it is a package, name the modules inside it, as in "
        f"--jfuzz={module}.losses --jfuzz={module}.layers."
    )


def _was_in(module: str, name: str) -> bool:
    """Whether it names a function or a method of the module itself, and not of one below it."""
    first, dot, _ = name.removeprefix(f"{module}.").partition(".")
    return name.startswith(f"{module}.") and (not dot or first[0].isupper())


def _distinct(searches: list[Searched]) -> list[FindingFields]:
    """One for each cause, though several searches or objectives may have met it."""
    found: dict[tuple[str, object], FindingFields] = {}
    for searched in searches:
        for finding in searched.result.findings:
            found.setdefault((finding.objective, finding.site and finding.site.identity), finding)
    return [first for first, *_ in outline.by_cause([*found.values()])]


def _report(searched: Searched, new: list[FindingFields | str]) -> str:
    """Of the `new` findings and names of warnings, those that this search gave."""
    findings = [finding for finding in searched.result.findings if finding in new]
    warnings = [warning for warning in searched.result.warnings if health.name_of(warning) in new]
    if not (findings or warnings):
        return ""
    report = outline.of_result(
        dataclasses.replace(searched.result, findings=findings, warnings=warnings)
    )
    advice = "If an input isn't valid, correct its annotation. To accept this, use --jfuzz-accept."
    rows = [outline.Row("assumed", searched.assumed, is_code=True), outline.Row("", [advice])]
    rows += [row for row in report.rows if row.label != "searched"]
    return text.of_outline(report._replace(rows=rows))


def _read_accepted(path: pathlib.Path) -> dict[str, Entries]:
    try:
        accepted = json.loads(path.read_bytes()) if path.exists() else {}
        for entries in accepted.values():
            for entry in entries:
                Fault.read(entry)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} can't be read ({type(error).__name__}: {error}). Mend it, or delete it and "
            "run with --jfuzz-accept."
        ) from error
    return accepted


def _write_accepted(path: pathlib.Path, accepted: dict[str, Entries]) -> None:
    """In one rename, so that an interrupt can't cut the file short."""
    listed = {name: entries for name, entries in sorted(accepted.items()) if entries}
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps(listed, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(path)
