"""A result as JSON, for other programs. docs/reports.md lists the fields."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import numpy as np

from jfuzz._core import values
from jfuzz._core.trees import children_of
from jfuzz._core.types import Frame, Operation, PyTree, Site, is_inexact
from jfuzz._frontends.target import named_arrays
from jfuzz._results.fields import FindingFields, ResultFields
from jfuzz._results.report import outline

_PLAIN_FIELDS = (
    "status function objectives domain strategy stop_reason executions seconds compile_seconds "
    "corpus_size unconfirmed warnings"
).split()


def to_json(result: ResultFields) -> str:
    document = {name: getattr(result, name) for name in _PLAIN_FIELDS} | {
        "seeds": len(result.failed_seeds),
        "failed_seeds": np.flatnonzero(result.failed_seeds).tolist(),
        "failed_at_start": np.flatnonzero(result.failed_at_start).tolist(),
        "shapes": [tried._asdict() for tried in result.shapes],
        "findings": [_finding(finding) for finding in result.findings],
        "approaches": [
            {
                "hazard": approach.hazard,
                "site": _site(approach.site),
                "executions": _tree(approach.executions),
                "margins": _tree(approach.margins),
            }
            for approach in result.approaches
        ],
    }
    return json.dumps(document, allow_nan=False, default=_plain)


def _finding(finding: FindingFields) -> dict[str, Any]:
    return {
        "objective": finding.objective,
        "site": _site(finding.site),
        "execution": finding.execution,
        "seed_index": finding.seed_index,
        "changed": values.count_changed(outline.compare_with_seed(finding))[0],
        "feature_names": finding.feature_names,
        "culprits": finding.culprits,
        "difference": finding.difference,
        "batch": finding.batch,
        "error": _tree(finding.error),
        "transforms": finding.transforms,
        **{name: _tree(getattr(finding, name)) for name in ("input", "seed", "output", "expected")},
        "params": None if finding.params is None else _tree(named_arrays(finding.params)),
    }


def _site(site: Site | None) -> dict[str, Any] | None:
    if site is None:
        return None
    names = (field.name for field in dataclasses.fields(site) if field.name != "readings")
    return {name: getattr(site, name) for name in names}


def _plain(thing: PyTree) -> Any:
    return vars(thing) if isinstance(thing, Frame | Operation) else _tree(thing)


def _tree(tree: PyTree) -> Any:
    if tree is None:
        return None
    if (children := children_of(tree)) is None:
        return _numbers(values.to_numpy(tree))
    if type(tree) in (list, tuple):
        return [_tree(child) for _, child in children]
    return {str(key): _tree(child) for key, child in children}


def _numbers(array: np.ndarray) -> Any:
    if not is_inexact(array):
        return array.tolist()
    wide = values.widen(array)
    if wide.dtype.kind == "c":
        return {"real": _numbers(wide.real), "imag": _numbers(wide.imag)}
    listed = wide.astype(object)
    listed[~np.isfinite(wide)] = [*map(str, wide[~np.isfinite(wide)])]  # JSON has no NaN.
    return listed.tolist()
