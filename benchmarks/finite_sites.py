"""Does a wrong but finite result get the line to fix?

Each case is a whole `jfuzz.run`. Where the search misses, the case's witness is located instead.
--reports adds a folder of further cases, each a module with `fn`, `search` and `witness`.
"""

import importlib
import pathlib
import sys
import time
import warnings

import jax

import jfuzz
from benchmarks import common, faults
from benchmarks.faults import unseen

# Model-labelled from each case's mechanism and repair, before any was run. First comes text on the
# lines that the case's own repair changes, then on lines where another repair would do as well.
EXPECTED = {
    "top_k_tie": (["mask = "], []),
    "bf16_rotary_angles": (["angle = "], []),
    "kabsch_reflection": (["jnp.linalg.svd", "jnp.linalg.det(u @ vt)"], []),
    "custom_vjp_one_branch": (["quadratic = "], []),
    "logsumexp_zero_weight": (["special.logsumexp(a, b=b)"], []),
    "int32_mcc_overflow": (["products[0] * products[1]"], []),
    "categorical_projection": (["hi = "], ["lo = "]),
    "wrap_to_far_face": (["cell = "], []),
    "quaternion_rare_branch": (["lead = "], []),
    "kepler_newton_wanders": (["start = "], ["s[2] < 20"]),
    "expert_buffer_overflow": (["buffer = "], []),
    "cell_list_overflow": (["members = "], []),
    "int32_square_sum": (["total = "], []),
    "float_routing_overflow": ([".at[expert, slot].set(1)"], []),
}
REPORTS = {
    "binomial_many_trials": (["log_prob(", "log_factorial", "normalize_term"], []),
    "complex_asinh": (["z + jnp.sqrt(z * z + 1)"], []),
    "left_padding_bleeds": (["h = table[tokens]"], ["mixed = "]),
    "odeint_gives_up_silently": (["root(level)"], []),
    "rows_share_a_mean": ([".mean()"], []),
    "window_cache_rolls_early": (["position >= first_roll"], []),
}


def from_suite(case, key):
    options = dict(max_findings=1, key=key, **faults.options(case))
    result = jfuzz.run(case.fn, case.seeds, max_executions=30_000, **options)
    if not result.findings:
        witness = jax.tree.map(lambda a: a[None], case.witness)
        result = jfuzz.run(case.fn, witness, max_executions=64, **options)
    return result


def from_report(name):
    module = importlib.import_module(name)
    result = module.search(module.fn)
    if not result.findings:
        module.seeds = jax.tree.map(lambda a: a[None], module.witness)
        result = module.search(module.fn)
    return result


def verdict(site, repaired, others):
    if site is None:
        return "none"
    if any(text in site.source for text in repaired):
        return "repaired line"
    return "as good a line" if any(text in site.source for text in others) else "wrong"


def main():
    arguments = common.parser(__doc__)
    arguments.add_argument("--reports", type=pathlib.Path)
    arguments.add_argument("--key", type=int, default=0, help="for the suite's cases")
    arguments.add_argument("--only", nargs="+", help="names of cases")
    options = arguments.parse_args()
    common.print_machine()
    warnings.simplefilter("ignore", jfuzz.HealthWarning)
    cases = {case.name: case for case in (*faults.CASES, *unseen.CASES)}
    labels = EXPECTED | (REPORTS if options.reports else {})
    sys.path.append(str(options.reports))
    rows = []
    for name in options.only or list(labels)[: 1 if options.quick else None]:
        started = time.process_time()
        result = from_report(name) if name in REPORTS else from_suite(cases[name], options.key)
        site = result.findings[0].site if result.findings else None
        told = verdict(site, *labels[name]) if result.findings else "no finding"
        seconds = f"{time.process_time() - started:.1f}"
        rows.append((name, told, seconds, f"`{site.source[:60]}`" if site else ""))
    common.print_table(["case", "line", "CPU seconds", "named"], rows)
    verdicts = [row[1] for row in rows]
    for told in sorted({*verdicts}):
        print(f"{told}: {verdicts.count(told)} of {len(rows)}")


if __name__ == "__main__":
    main()
