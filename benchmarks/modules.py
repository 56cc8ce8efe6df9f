"""`pytest --jfuzz` on the tests of three libraries, as their source distributions ship them.

Download and unpack those first, and install what their tests need:

    pip install ".[bench]" pytest absl-py dm-haiku
    pip download --no-deps --no-binary optax,rlax,distrax optax rlax distrax
    for archive in *.tar.gz; do tar xf $archive; done
    python -m benchmarks.modules --sources .
"""

import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from xml.etree import ElementTree

import pytest

from benchmarks import common

# Distrax has over 12,000 tests. Every fifth is run, of its utilities and every fifth other file.
EVERY = 5
DISTRAX = "utils/*_test.py", "bijectors/*_test.py", "distributions/*_test.py"
QUICK = """
import jax.numpy as jnp
import optax

def test_cosine():
    assert optax.losses.cosine_similarity(jnp.array([1.0, -2.0]), jnp.array([2.0, 1.0])) < 0.1
"""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """This file is a plugin of its own runs. A busy machine stretches the clock, but not this."""
    started = time.process_time()
    try:
        return (yield)
    finally:
        item.user_properties.append(("cpu", time.process_time() - started))


def pytest_collection_modifyitems(config, items):
    if config.option.jfuzz == ["distrax"]:
        items[:] = items[::EVERY]


def suite(library, folder, start):
    """The module, and the tests that are run."""
    if library == "optax":
        return "optax.losses", ["optax/losses"]
    if library == "rlax":
        return "rlax", ["rlax"]
    utilities, *others = (sorted((folder / "distrax/_src").glob(files)) for files in DISTRAX)
    return "distrax", [*utilities, *(file for files in others for file in files[start::EVERY])]


def checked(module, tests, folder, reports):
    """One row of the table. What pytest printed, with each finding, goes to `reports`."""
    xml = (reports / f"{module}.xml").absolute()
    command = [sys.executable, "-m", "pytest", "-q", f"--jfuzz={module}", f"--junitxml={xml}"]
    command += ["-p", "benchmarks.modules", *tests]
    env = os.environ | {"PYTHONPATH": str(pathlib.Path(__file__).parents[1])}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    (reports / f"{module}.txt").write_text(done.stdout + done.stderr)
    cases = list(ElementTree.parse(xml).iter("testcase"))
    called = [case for case in cases if case.get("classname") == "jfuzz"]
    searched = [case for case in called if case.find("skipped") is None]
    if not searched:
        sys.exit(done.stdout + done.stderr)
    failures = [failure.text for case in searched for failure in case.iter("failure")]
    findings = sum(len(re.findall(r"^\d+\. ", failure, re.MULTILINE)) for failure in failures)
    seconds = statistics.median(float(case.get("time")) for case in searched)
    cpu = statistics.median(float(case.find(".//property").get("value")) for case in searched)
    share = f"{len(searched)} ({len(searched) / len(called):.0%})"
    return (
        module,
        len(cases) - len(called),
        len(called),
        share,
        f"{seconds:.1f}",
        f"{cpu:.1f}",
        findings,
    )


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--sources", type=pathlib.Path, help="the folder of the unpacked sources")
    parser.add_argument("--only", nargs="+", default=["optax", "rlax", "distrax"])
    parser.add_argument("--reports", type=pathlib.Path, help="a folder to keep the reports in")
    parser.add_argument("--start", type=int, default=0, help="the first of Distrax's files")
    args = parser.parse_args()
    if not (args.quick or args.sources):
        parser.error("give --sources, the folder in which the source distributions are unpacked")
    common.print_machine()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        reports = args.reports or pathlib.Path(scratch)
        reports.mkdir(parents=True, exist_ok=True)
        if args.quick:
            pathlib.Path(scratch, "test_quick.py").write_text(QUICK)
            rows.append(checked("optax.losses", [], scratch, reports))
        for library in [] if args.quick else args.only:
            (folder,) = args.sources.absolute().glob(f"{library}-*/")
            rows.append(checked(*suite(library, folder, args.start), folder, reports))
    header = ["module", "tests", "functions called", "searched", "median s", "of CPU", "findings"]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
