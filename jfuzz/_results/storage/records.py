"""A `Result` as JSON and back. Fields that aren't named here are plain JSON already."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from jfuzz._core.types import Curve, Frame, InputError, Operation, PyTree, Readings, Site
from jfuzz._frontends.target import is_array
from jfuzz._results.fields import OtherFailures
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Approach, Failures, Finding, Lineage, Result, Tried
from jfuzz._results.storage import trees
from jfuzz._results.storage.files import Json, Reader, Writer

_TREES = {
    Result: ("failed_seeds", "failed_at_start", "seeds_of_failures", "params_of_failures"),
    Finding: ("input", "seed", "output", "expected", "params"),
    Failures: Failures._fields,
    OtherFailures: ("seeds", "params"),
    Lineage: Lineage._fields,
    Approach: ("executions", "margins"),
}
_RECORDS = {
    "findings": Finding,
    "failures": Failures,
    "other_failures": OtherFailures,
    "corpus": Lineage,
    "approaches": Approach,
    "shapes": Tried,
    "site": Site,
    "chain": Operation,
    "recipe": Recipe,
    "stack": Frame,
    "library": Frame,
    "counterpart": Frame,
    "needs_float32": Frame,
    "readings": Readings,
    "curves": Curve,
}
_LISTS = ("findings", "warnings")  # Every other sequence is a tuple.


def _fields(kind: Any) -> tuple[str, ...]:
    return getattr(kind, "_fields", None) or tuple(f.name for f in dataclasses.fields(kind))


def encode(record: Any, writer: Writer) -> Json:
    def field(name: str, value: Any) -> Json:
        if name == "params":  # They may hold functions and other settings, which a file can't.
            value = jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, value)
        if name in _TREES.get(type(record), ()):
            return trees.encode(value, writer.array)
        if name not in _RECORDS or value is None:
            return value
        if isinstance(value, _RECORDS[name]):
            return encode(value, writer)
        return [encode(item, writer) for item in value]

    return {name: field(name, getattr(record, name)) for name in _fields(type(record))}


def decode_result(reader: Reader, like: PyTree) -> Result:
    templates = trees.Templates(like)

    def decode(kind: Any, saved: Json) -> Any:
        # Unknown fields are skipped, so that adding one needs no new format version.
        known = [name for name in _fields(kind) if name in saved]
        fields = {name: field(kind, name, saved[name]) for name in known}
        if kind is Failures and "is_finite" not in fields:  # Version 0.2.0 didn't tell.
            names = (finding["objective"] for finding in reader.document["result"]["findings"])
            is_finite = not any(name.startswith("non_finite") for name in names)
            fields["is_finite"] = np.full(len(fields["seed_index"]), is_finite)
        if kind is Recipe and "writes" not in fields:
            fields["writes"] = bool(fields["values"].get("state"))
        return kind(**fields)

    def field(kind: Any, name: str, value: Json) -> Any:
        if name in _TREES.get(kind, ()):
            return templates.decode(value, reader.array)
        if isinstance(value, list):
            items = [field(kind, name, item) for item in value]
            return items if name in _LISTS else tuple(items)
        return decode(_RECORDS[name], value) if name in _RECORDS and value is not None else value

    result = decode(Result, reader.document["result"])
    example = reader.document["result"]["failures"]["inputs"]
    if like is not None and example is not None and templates.structure_of(example) is None:
        raise InputError(
            f"like doesn't have the structure of the saved examples, {trees.describe(example)}. "
            "Pass one example or the seeds; or (example, output) to restore the outputs too."
        )
    return result
