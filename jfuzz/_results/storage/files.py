"""One file: a zip of a JSON document and the arrays that it names, replaced atomically."""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.array_files import read_array
from jfuzz._core.types import InputError, is_key

VERSION = 1
_DOCUMENT = "document.json"

Json = Any


def partial_name(name: str) -> str:
    """What a file is called until it is whole."""
    return f".{name}.partial"


class Writer:
    """Collects arrays, and gives for each the JSON that stands for it."""

    def __init__(self) -> None:
        self._members: dict[str, np.ndarray] = {}

    def array(self, value: Any) -> Json:
        entry: Json = {"array": f"{len(self._members)}.npy", "jax": isinstance(value, jax.Array)}
        if is_key(value):
            entry["key"] = str(jax.random.key_impl(value))
            value = jax.random.key_data(value)
        array = np.asarray(value)
        entry["dtype"] = array.dtype.name
        if array.dtype.isbuiltin == 2:  # bfloat16 and its kin, for which .npy has no name.
            array = array.view(f"u{array.dtype.itemsize}")
        self._members[entry["array"]] = array
        return entry

    def save(self, file: pathlib.Path, document: dict[str, Json]) -> None:
        text = json.dumps({"jfuzz_format": VERSION, **document}, default=_plain_number)
        with _replacing(file) as stream, zipfile.ZipFile(stream, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_DOCUMENT), text)
            for name, array in self._members.items():
                with archive.open(name, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


class Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.document = json.loads(archive.read(_DOCUMENT))

    def array(self, entry: Json) -> Any:
        # The member is read to its end first, because only then is its checksum compared.
        array = read_array(self._archive.read(entry["array"]))
        if array.dtype.name != entry["dtype"]:
            array = array.view(jnp.dtype(entry["dtype"]))
        if "key" in entry:
            return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["key"])
        narrows = entry["jax"] and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
        return jax.device_put(array) if entry["jax"] and not narrows else array


@contextlib.contextmanager
def reading(file: pathlib.Path) -> Iterator[Reader]:
    """Opens `file`. Whatever goes wrong while the block decodes it becomes an `InputError`."""
    try:
        stream = file.open("rb")
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror}.") from error
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            reader = Reader(archive)
            if (version := reader.document["jfuzz_format"]) > VERSION:
                raise InputError(
                    f"{file} has format version {version}, and this jfuzz reads up to {VERSION}. "
                    "Upgrade jfuzz to open it."
                )
            yield reader
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A flipped bit can make zipfile raise almost anything.
        raise InputError(
            f"{file} is damaged, or jfuzz didn't write it ({type(error).__name__}: {error}). "
            "If it is a copy, copy it again; otherwise start a new campaign."
        ) from error


@contextlib.contextmanager
def _replacing(file: pathlib.Path) -> Iterator[BinaryIO]:
    partial = file.with_name(partial_name(file.name))
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, file)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    sync_directory(file.parent)


def sync_directory(directory: pathlib.Path) -> None:
    """Makes a rename outlast a power cut, on the file systems that offer that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _plain_number(value: object) -> Json:
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return value.tolist()
    raise TypeError(f"{value!r} can't be written as JSON.")
