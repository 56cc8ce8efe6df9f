"""jfuzz's options for pytest, which loads this module in every run.

It stands outside the package and imports neither jfuzz nor JAX without `--jfuzz`, so that a run
that doesn't use them is no slower. `jfuzz.testing` reads `configs`.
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
        "--jfuzz",
        action="append",
        default=[],
        metavar="MODULE",
        help="search each public function of this module that the tests call (may be repeated)",
    )
    group.addoption(
        "--jfuzz-accept",
        action="store_true",
        help="write the findings of --jfuzz to jfuzz-accepted.json, so that only new ones fail",
    )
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


@pytest.hookimpl(tryfirst=True)  # A mistake shows before xdist starts its workers.
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if config.option.jfuzz:
        from jfuzz._modules import ModuleCheck

        config.pluginmanager.register(ModuleCheck(config))
    elif config.option.jfuzz_accept:
        raise pytest.UsageError("--jfuzz-accept needs the module too, as in --jfuzz=mylib.losses.")
