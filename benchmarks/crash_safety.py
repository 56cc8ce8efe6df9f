"""Kills a saving campaign at random moments, and checks what it leaves.

    python -m benchmarks.crash_safety

After each SIGKILL the campaign must load, hold every finding that it had announced, and resume to
the findings of an unbroken run.
"""

import argparse
import collections
import pathlib
import random
import signal
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import common

ANNOUNCEMENT = "jfuzz: found"
Found = collections.namedtuple("Found", "line execution input")


def three_faults(x):
    """The rare two hide behind a hash, so they turn up well into the campaign."""
    digest = jnp.sum(jax.lax.bitcast_convert_type(x, jnp.uint32) * np.uint32([3, 5, 7, 11]))
    for _ in range(2):
        digest = (digest ^ (digest >> 15)) * np.uint32(0x846CA68B)
    common = jnp.log(x[0] - 0.01)
    rare = jnp.sqrt(digest % 5_003 - 0.5)
    rarest = 1 / ((digest + 1) % 20_011)
    return common + rare + rarest


def campaign(options, **where):
    return jfuzz.run(
        three_faults,
        np.full((4, 4), 0.5, np.float32),
        domain=jfuzz.domains.box(0, 1),
        strategy=getattr(jfuzz.strategies, options.strategy)(),
        max_executions=options.executions,
        **where,
    )


def fingerprint(result):
    return [Found(f.site.line, f.execution, f.input.tolist()) for f in result.findings]


def faults(findings):
    return [(finding.line, finding.execution) for finding in findings]


def run_child(scratch, path, kill_after=None):
    """Runs a campaign in a child, timed from when its directory appears.

    Returns the seconds it ran, the findings it announced, and whether it was killed.
    """
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--child", scratch, path]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stderr=log) as child:
        while not path.exists() and child.poll() is None:
            time.sleep(0.001)
        started = time.perf_counter()
        try:
            child.wait(kill_after)
        except subprocess.TimeoutExpired:
            child.kill()
        killed = child.wait() == -signal.SIGKILL
        log.seek(0)
        text = log.read().decode(errors="replace")
    if child.returncode and not killed:
        raise RuntimeError(f"The campaign failed:\n{text}")
    return time.perf_counter() - started, text.count(ANNOUNCEMENT), killed


def main():
    parser = common.parser(__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--strategy", default="guided")
    parser.add_argument("--executions", type=int, default=300_000)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.quick:
        options.kills, options.strategy, options.executions = 1, "uniform", 1_000_000
    if options.child:
        scratch, path = options.child
        share_compilations(scratch)
        campaign(options, save_to=path, progress=True)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        share_compilations(scratch)
        return kill_and_check(options, pathlib.Path(scratch))


def share_compilations(scratch):
    """Makes the moments fall in the search and the saves, not in the compiler."""
    jax.config.update("jax_compilation_cache_dir", str(pathlib.Path(scratch, "cache")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def kill_and_check(options, scratch):
    run_child(scratch, scratch / "cold")
    duration, announced, _ = run_child(scratch, scratch / "unbroken")
    unbroken = fingerprint(jfuzz.load(scratch / "unbroken"))
    found_at = ", ".join(f"{finding.execution:,}" for finding in unbroken)
    print(f"Unbroken: {duration:.1f} s, {announced} findings announced, at executions {found_at}\n")
    print("killed after  executions saved  announced  kept  same faults  same inputs")
    moments, verdicts = random.Random(0), []
    while len(verdicts) < options.kills:
        path = pathlib.Path(tempfile.mkdtemp(dir=scratch), "campaign")
        seconds, announced, killed = run_child(scratch, path, moments.uniform(0, duration))
        if not killed:
            continue
        if (path / "result.npz").exists():
            saved, resumed = jfuzz.load(path), campaign(options, resume=path, progress=False)
            executions, kept = saved.executions, fingerprint(saved)
        else:  # Killed within the first save: the directory must still be usable.
            resumed, executions, kept = campaign(options, save_to=path, progress=False), 0, []
        after = fingerprint(resumed)
        # A finding is saved before it is shrunk, so a kill in between changes only its input.
        same = faults(after) == faults(unbroken)
        verdicts.append(
            same and announced <= len(kept) and faults(kept) == faults(after[: len(kept)])
        )
        counts = f"{executions:16,}  {announced:9}  {len(kept):4}"
        print(f"{seconds:10.2f} s  {counts}  {same!s:>11}  {after == unbroken!s:>11}", flush=True)
    print(f"\n{sum(verdicts)} of {len(verdicts)} kills lost nothing and resumed.")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
