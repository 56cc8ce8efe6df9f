"""Does a finding name the line to fix? Beside checkify and jax_debug_nans, on the same input.

Each case is a whole `jfuzz.run`, so this also gives the wall time to a first finding.
"""

import linecache
import time
import traceback

import jax
import numpy as np
from jax.experimental import checkify

import jfuzz
from benchmarks import common, faults

# Model-labelled from each case's `mechanism`: text on the lines that a reader would fix.
EXPECTED = {
    "softplus_overflow": ["jnp.log(1 + jnp.exp(z))"],
    "entropy_log_softmax": ["jnp.log(p)"],
    "focal_fractional_pow": ["** 0.5"],
    "tanh_gaussian_logprob": ["jnp.arctanh(action)"],
    "chunked_decay": ["jnp.exp(-total)"],
    "ms_ssim_negative_base": ["** exponent"],
    "f16_attention_logits": ["q @ k.T"],
    "arccos_straight_angle": ["jnp.arccos("],
    "jit_fma_equal_squares": ["hi**2 - lo**2"],
    "norm_of_dead_embedding": ["jnp.linalg.norm(z)"],
    "coincident_nodes": ["jnp.sqrt(sq"],
    "where_cube_root": ["** (1 / 3)"],
    "eigh_repeated_eigenvalue": ["jnp.linalg.eigh"],
    "scan_naive_sigmoid": ["jnp.exp(-state)"],
    "scan_ode_negative_sqrt": ["drain = "],
    "while_sinkhorn": ["1 / (jnp.exp(log_k) @ v)", "1 / (u @ jnp.exp(log_k))"],
    "all_masked_attention": ["-jnp.inf"],
    "label_out_of_range": ["label = ", "with_integer_labels"],
    "gumbel_zero_draw": ["jnp.log("],
    "all_logits_underflow": ["e = jnp.exp(", "e / e.sum()"],
    "all_channels_shut": ["g @ reversal /"],
    "ciou_perfect_box": ["v / (1 - iou + v"],
    "leave_one_out_std": ["advantage = ", "std = "],
    "spline_tail_discriminant": ["inner = ", "jnp.sqrt(b * b"],
    "zero_tau_among_decoys": ["-t / (tau", "tau = "],
}


def checked(case):
    if case.kind == "value":
        return case.fn
    return jax.grad(lambda x: sum(a.sum() for a in jax.tree.leaves(case.fn(x))), allow_int=True)


def _case_line(frames):
    """The innermost line of a traceback that is in the fault suite."""
    inside = [(file, line) for file, line in frames if "faults" in file]
    return linecache.getline(*inside[-1]) if inside else ""


def by_checkify(case, x):
    """The line that it names, "" if it names none, or None if it stays silent."""
    try:
        error, _ = jax.jit(checkify.checkify(checked(case), checkify.float_checks))(x)
    except Exception:
        return None
    if (found := error.get_exception()) is None:
        return None
    stack = found.traceback_info
    frames = traceback.extract_tb(stack.as_python_traceback()) if stack else []
    return _case_line((f.filename, f.lineno) for f in frames)


def by_debug_nans(case, x):
    try:
        with jax.debug_nans(True), jax.disable_jit():
            checked(case)(jax.tree.map(jax.numpy.asarray, x))
    except FloatingPointError as error:
        chain = [e for e in (error.__cause__, error) if e is not None]
        frames = [f for e in chain for f in traceback.extract_tb(e.__traceback__)]
        return _case_line((f.filename, f.lineno) for f in frames)
    return None


def changed(finding):
    pairs = zip(jax.tree.leaves(finding.input), jax.tree.leaves(finding.seed))
    return sum(int(np.sum(np.asarray(a) != np.asarray(b))) for a, b in pairs)


def main():
    quick = common.parser(__doc__).parse_args().quick
    common.print_machine()
    rows, walls, shrinkage = [], [], []
    for case in faults.CASES[: 1 if quick else None]:
        jax.clear_caches()
        started = time.perf_counter()
        result = jfuzz.run(
            case.fn, case.seeds, max_findings=1, max_executions=200_000, **faults.options(case)
        )
        if case in faults.shallow.CASES:
            walls.append(time.perf_counter() - started)
        if not result.findings:
            continue
        finding = result.findings[0]
        assert faults.shallow.fails(case, finding.input), case.name
        shrinkage.append((finding.changed_before_shrinking, changed(finding)))
        if case.name in EXPECTED:
            lines = (
                finding.site and finding.site.source,
                by_checkify(case, finding.input),
                by_debug_nans(case, finding.input),
            )
            verdicts = [
                "silent"
                if line is None
                else "right"
                if any(e in line for e in EXPECTED[case.name])
                else "other"
                for line in lines
            ]
            rows.append((case.name, *verdicts))
    totals = [f"{[row[n] for row in rows].count('right')} of {len(rows)}" for n in (1, 2, 3)]
    common.print_table(["case", "jfuzz", "checkify", "jax_debug_nans"], [*rows, ("right", *totals)])
    before, after = np.array(shrinkage).T
    print(f"Changed elements, median: {np.median(before):g} as found, {np.median(after):g} shrunk")
    print(f"Median share kept: {np.median(after / before):.2f}")
    print(f"Shallow cases, wall seconds: median {np.median(walls):.1f}, most {max(walls):.1f}")


if __name__ == "__main__":
    main()
