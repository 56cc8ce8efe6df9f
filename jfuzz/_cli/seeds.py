"""Reads seeds from a file."""

from __future__ import annotations

import dataclasses
import io
import pathlib
import zipfile
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jfuzz._cli.csv_rows import Format
from jfuzz._cli.csv_table import read_csv
from jfuzz._core.array_files import read_array
from jfuzz._core.types import InputError, is_inexact

_TEXT = (".csv", ".tsv", ".txt")


@dataclasses.dataclass(frozen=True)
class Table:
    """As much of a DataFrame as `jfuzz.run` needs to report features by name."""

    columns: list[str]
    values: np.ndarray

    def __getitem__(self, column: str) -> np.ndarray:
        return self.values[:, self.columns.index(column)]


def read_seeds(
    path: str,
    *,
    dtype: str | None = None,
    drop: Sequence[str] = (),
    decimal: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    allows_nan: bool = False,
) -> Any:
    """An array; a dict of them for an .npz with several; a `Table` for a CSV with a header."""
    file = pathlib.Path(path)
    suffix = file.suffix.lower()
    if suffix not in (".npy", ".npz", *_TEXT):
        raise InputError(f"Seeds come from a .npy, .npz or .csv file. Save {path} as one of those.")
    try:
        if suffix in _TEXT:
            given = Format(decimal, header, delimiter, encoding)
            names, values = read_csv(file, given, drop, allows_nan)
            values = _converted(values, dtype)
            return Table(names, values) if names else values
        if {decimal, header, delimiter, encoding} != {None} or (drop and suffix == ".npy"):
            raise InputError(
                "--decimal, --header, --delimiter, --encoding and --drop are for a CSV, but "
                f"{path} isn't one."
            )
        arrays = _read_numpy(file, drop)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    arrays = {name: _converted(array, dtype) for name, array in arrays.items()}
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays


def _read_numpy(file: pathlib.Path, drop: Sequence[str]) -> dict[str, np.ndarray]:
    content = file.read_bytes()
    try:
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            found = {"": read_array(content)}
        else:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                members = {name.removesuffix(".npy"): name for name in archive.namelist()}
                found = {
                    name: np.empty(0) if name in drop else read_array(archive.read(member))
                    for name, member in members.items()
                }
    except Exception as error:  # A flipped bit can make zipfile raise almost anything.
        raise InputError(
            f"{file} is damaged, or holds Python objects, which jfuzz never unpickles ({error}). "
            "Write arrays of numbers with numpy.save or numpy.savez."
        ) from error
    if unknown := [name for name in drop if name not in found]:
        raise InputError(f"{file} has no array {unknown[0]!r}, only {', '.join(found)}.")
    return {name: np.asarray(array) for name, array in found.items() if name not in drop}


def _converted(array: np.ndarray, dtype: str | None) -> np.ndarray:
    if dtype is None:
        return array
    try:
        with np.errstate(all="ignore"):
            converted = array.astype(jnp.dtype(dtype))
    except (TypeError, ValueError) as error:
        raise InputError(f"Can't convert the seeds to --dtype {dtype}: {error}.") from error
    lost = np.isinf(converted) & ~np.isinf(array) if is_inexact(converted) else converted != array
    if lost.any():
        raise InputError(f"The seeds hold {array[lost][0]}, which doesn't fit --dtype {dtype}.")
    return converted
