"""What each part of guided search contributes: the fault suite with that part switched off.

The step asks the host which parts are on, so that one compilation serves all variants. That makes
their times alike, so only executions are compared.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import common, faults
from benchmarks.faults import shallow, unseen
from jfuzz import strategies
from jfuzz.schedules._guided import Guided

LONG = "kepler_newton_wanders spline_tail_discriminant zero_tau_among_decoys expert_buffer_overflow"
SCHEDULE = ["adaptive schedule", "holding margins", "followers", "corpus"]
MUTATORS = "descent newton block_noise bounds special_values copies crossover jitter".split()
VARIANTS = {
    "nothing": [],
    "gradients": MUTATORS[:2],
    "structured mutations": MUTATORS[3:],
    "the whole schedule": SCHEDULE,
    **{part: [part] for part in SCHEDULE + MUTATORS},
}


@dataclasses.dataclass(frozen=True)
class Switchboard(Guided):
    off: list = dataclasses.field(default_factory=list)

    def switches(self, step):
        return np.array([part not in self.off for part in SCHEDULE + MUTATORS])

    def __call__(self, lane):
        on = jax.pure_callback(self.switches, self.switches(0), lane.step)
        corpus = lane.corpus._replace(size=jnp.where(on[3], lane.corpus.size, 0))
        return Guided(*on[:3], on[4:])(dataclasses.replace(lane, corpus=corpus))


def measure(case, variants, keys, executions):
    """Per variant, the executions to the first finding for each key, or None."""
    jax.clear_caches()
    board = Switchboard()
    strategy = strategies.guided(schedule=board)
    runner = common.Runner(case.fn, case.seeds, strategy=strategy, **faults.options(case))
    runner.dispatcher.examiner.shrink = runner.dispatcher.examiner.locate = lambda *_: None
    found = {}
    for name in variants:
        board.off[:] = VARIANTS[name]
        results = [runner.run(key, executions=executions, findings=1) for key in range(keys)]
        assert all(shallow.fails(case, f.input) for result in results for f in result.findings)
        found[name] = [r.findings[0].execution if r.findings else None for r in results]
    return found


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--long", action="store_true", help="the cases that take over 20,000")
    parser.add_argument("--unseen", action="store_true", help="the cases written after the search")
    parser.add_argument("--keys", type=int, default=5)
    options = parser.parse_args()
    options.executions = 131_072 if options.long else 8192
    cases = [case for case in faults.CASES if (case.name in LONG.split()) == options.long]
    cases = [case for case in cases if case.name != "gumbel_zero_draw"]  # It needs millions.
    cases = unseen.CASES if options.unseen else cases
    doubtful = ["nothing", *SCHEDULE, "block_noise", "copies", "crossover"]  # On the short cases.
    variants = doubtful if options.long else [*VARIANTS]
    if options.quick:
        cases, variants = cases[:1], variants[:2]
    common.print_machine()
    runs = {}
    for case in cases:
        runs[case.name] = measure(case, variants, options.keys, options.executions)
        print(case.name, runs[case.name], flush=True)
    rows = []
    for name in variants:
        found = np.array([run[name] for run in runs.values()], float)
        typical = np.exp(np.log(np.nan_to_num(found, nan=options.executions)).mean())
        hits = ~np.isnan(found)
        solved = f"{np.sum(hits.mean(1) > 0.5)} of {len(cases)}"
        rows.append((name, solved, f"{hits.sum()} of {hits.size}", common.count(typical)))
    print()
    common.print_table(["switched off", "found on most keys", "runs", "geometric mean"], rows)


if __name__ == "__main__":
    main()
