"""Reads .npy data from people's files."""

from __future__ import annotations

import io
import math

import numpy as np
from numpy.lib import format as npy


def read_array(content: bytes) -> np.ndarray:
    """Raises `ValueError` if it is damaged or pickled. NumPy alone would allocate any claim."""
    stream = io.BytesIO(content)
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    # Items of no size take no room, but as many as are claimed would be converted or looped over.
    claimed, held = math.prod(shape) * max(dtype.itemsize, 1), len(content) - stream.tell()
    if not dtype.hasobject and (claimed > held or min(shape, default=0) < 0):
        raise ValueError(f"its header claims {dtype} of shape {shape}, but {held:,} bytes follow")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
