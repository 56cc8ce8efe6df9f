"""jfuzz's options for pytest, which loads this module in every run.

It stands outside the package and imports neither jfuzz nor JAX, so that a run that doesn't use
them is no slower. `jfuzz.testing` reads `configs`.
"""

import argparse
import math

import pytest

configs: list[pytest.Config] = []  # Of the runs in progress, the innermost last.


def _factor(text: str) -> float:
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not 0 < factor < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, such as 0.1 or 10: {text!r}")
    return factor


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("jfuzz")
    group.addoption(
        "--jfuzz-budget",
        type=_factor,
        default=1.0,
        metavar="FACTOR",
        help="multiply the executions and seconds of each search by this",
    )
    group.addoption(
        "--jfuzz-cache",
        choices=("on", "off"),
        help="keep what searches compile on disk, or don't (default: as JAX is set)",
    )


def pytest_configure(config: pytest.Config) -> None:
    configs.append(config)
    config.add_cleanup(lambda: configs.remove(config))
