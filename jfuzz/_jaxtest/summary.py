"""What a campaign found: as text, as JSON, and as files that grow while it runs."""

from __future__ import annotations

import collections
import dataclasses
import json
import pathlib
import textwrap
from typing import Any

import jax

from jfuzz._core.types import InputError


@dataclasses.dataclass(frozen=True)
class Report:
    program: int
    kind: str
    check: str
    backend: str
    summary: str
    operations: list[str]
    operations_before: int
    source: str
    tolerance: float | None
    confirmed: bool  # Whether `script` failed when run alone.
    log: str
    script: str
    original: str  # The script before reducing.

    @property
    def file_name(self) -> str:
        return f"program_{self.program}.py"


@dataclasses.dataclass(frozen=True)
class Record:
    """What became of one program."""

    program: int
    finite: bool
    checks: list[str]
    seconds: float
    report: Report | None


class Summary:
    def __init__(self, settings: dict[str, Any], directory: str | None = None) -> None:
        self.settings = settings
        self.directory = _empty_directory(directory) if directory is not None else None
        self.records: list[Record] = []
        self.backends: list[str] = []
        self.seconds = 0.0
        self.stop_reason: str | None = None

    @property
    def reports(self) -> list[Report]:
        return sorted((r.report for r in self.records if r.report), key=lambda r: r.program)

    def add(self, record: Record) -> None:
        self.records.append(record)
        if self.directory is None:
            return
        if report := record.report:
            (self.directory / "original").mkdir(exist_ok=True)
            (self.directory / "original" / report.file_name).write_text(report.original, "utf-8")
            (self.directory / report.file_name).write_text(report.script, "utf-8")
        if report or len(self.records) % 50 == 0:
            self.save()

    def save(self) -> None:
        if self.directory is None:
            return
        for name, text in ("summary.json", self.to_json()), ("summary.txt", str(self)):
            draft = self.directory / f"{name}.tmp"
            draft.write_text(text + "\n", "utf-8")
            draft.replace(self.directory / name)

    def checks(self) -> dict[str, int]:
        return collections.Counter(check for record in self.records for check in record.checks)

    def to_json(self) -> str:
        reports = [dataclasses.asdict(report) for report in self.reports]
        for report in reports:
            del report["original"]
        data = {
            "jax": jax.__version__,
            "backends": self.backends,
            "settings": self.settings,
            "stop_reason": self.stop_reason,
            "seconds": self.seconds,
            "worker_seconds": sum(record.seconds for record in self.records),
            "programs": len(self.records),
            "finite": sum(record.finite for record in self.records),
            "not_finite": sorted(record.program for record in self.records if not record.finite),
            "checks": self.checks(),
            "reports": reports,
        }
        return json.dumps(data, indent=1)

    def __str__(self) -> str:
        total, finite = len(self.records), sum(record.finite for record in self.records)
        confirmed = [report for report in self.reports if report.confirmed]
        stopped = {"max_seconds": " Time ran out.", "interrupted": " Interrupted."}
        checks = ", ".join(f"{name} {count:,}" for name, count in self.checks().items())
        lines = [
            f"Programs: {total:,} in {self.seconds:.0f} s with JAX {jax.__version__}, {finite:,} "
            f"({finite / max(total, 1):.1%}) with finite values."
            + stopped.get(self.stop_reason or "", ""),
            f"Checks: {checks or 'none'}.",
            f"Findings: {len(confirmed)}.",
        ]
        alike: dict[Any, list[Report]] = {}
        for report in confirmed:
            key = report.kind, report.check, report.backend, *report.operations
            alike.setdefault(key, []).append(report)
        for first, *others in alike.values():
            lines += ["", f"Program {first.program}: {first.summary}"]
            lines.append(textwrap.indent(first.source if self.directory else first.script, "    "))
            if self.directory:
                lines.append(f"  Run it: python {self.directory / first.file_name}")
            if others:
                lines.append(f"  Programs like it: {', '.join(str(r.program) for r in others)}")
        if unconfirmed := [report for report in self.reports if not report.confirmed]:
            lines += ["", "These didn't fail again when run alone:"]
            lines += [f"  Program {report.program}: {report.summary}" for report in unconfirmed]
        return "\n".join(lines)


def _empty_directory(text: str) -> pathlib.Path:
    directory = pathlib.Path(text)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if any(directory.iterdir()):
            raise InputError(f"{directory} isn't empty. Give --save-to a new directory.")
    except OSError as error:
        raise InputError(f"Can't save to {directory}: {error.strerror}.") from error
    return directory
