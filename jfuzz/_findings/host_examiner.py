"""An examiner that spends few calls of a host function on shrinking."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np

from jfuzz._core.codes import Code, Points, clipped
from jfuzz._core.types import Array, PyTree, Site, take
from jfuzz._engine.execute import Batch
from jfuzz._findings.bisecting import Bisector
from jfuzz._findings.examiner import Examiner, Shrunk, Suspect
from jfuzz._frontends.host.faults import is_fatal

Decode = Callable[[Batch], tuple[Code, list[Array], PyTree]]


class HostExaminer(Examiner):
    def __init__(self, usual: Examiner, decode: Decode, lanes: int) -> None:
        """`decode` is compiled for so many `lanes`."""
        vars(self).update(vars(usual))
        self._decode, self._lanes = decode, lanes

    def shrink(
        self, arrays: list[Array], suspect: Suspect, site: Site | None, lanes: int
    ) -> Shrunk | None:
        regions, first, best = suspect.origin.regions, np.zeros(self._lanes, np.int32), None

        def attempt(code: Code) -> Code | None:
            nonlocal best
            codes = clipped(take(take(code, None), first), regions)
            batch = self.engine.executor.batch(suspect.origin, Points(codes, first, first))
            valid = take(jax.device_get(self._decode(batch)[0]), 0)
            if not (found := self.same_fault(arrays, suspect._replace(code=valid), site)):
                return None
            best = found
            return valid

        fatal = bool(site and is_fatal(site))
        bisector = Bisector(suspect.code, take(regions.home, 0), attempt, fatal)
        bisector.shrink(scales_ints=not self.engine.space.layout.texts)
        return best
