"""Keeps the processes of one run in step. Each runs the same host loop, and the first leads."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jfuzz._core.sharding import Placement, host_copy
from jfuzz._core.types import InputError


class Processes:
    """All processes must call each method at the same point. A lone one waits for nobody."""

    def __init__(self, placement: Placement) -> None:
        self.mesh = placement.mesh if placement.spans_processes else None
        self.leads = not self.mesh or self.mesh.devices.flat[0].process_index == jax.process_index()

    def gather(self, row: Any) -> np.ndarray:
        """The rows of int32 that all processes give, one per device, the leader's first."""
        own = np.asarray(row, np.int32)[None]
        if not self.mesh:
            return own
        sharding = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        shape = self.mesh.size, own.shape[1]
        return host_copy(jax.make_array_from_callback(shape, sharding, lambda index: own))

    def exchange(self, data: Any) -> list[Any]:
        """Like `gather`, for anything that JSON can hold."""
        if not self.mesh:
            return [data]
        text = json.dumps(data).encode()
        words = int(self.gather([len(text)]).max()) // 4 + 1
        rows = self.gather(np.frombuffer(text.ljust(4 * words), np.int32))
        return [json.loads(row.tobytes()) for row in rows]

    def require_same(self, arguments: dict[str, str]) -> None:
        everyones = self.exchange(arguments)
        for name, value in arguments.items():
            if any(other[name] != value for other in everyones):
                raise InputError(
                    f"The processes gave jfuzz.run different {name}. They run one search "
                    "together, so each must pass the same arguments, with all of the seeds."
                )

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An `InputError` in one process is raised in all, so that none is left waiting."""
        try:
            yield
        except InputError as error:
            self.exchange(str(error))
            raise
        if message := next(filter(None, self.exchange("")), None):
            raise InputError(f"In another process: {message}")
