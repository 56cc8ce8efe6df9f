"""A function that kills its worker, in a module that a new worker imports quickly."""

import ctypes
import os


def dies(x):
    if x[0] > 0.9:
        os.abort()
    if x[1] > 0.9:
        ctypes.string_at(0)
    while x[2] > 0.9:
        x = x + 0
        x = x * 1
    return x
