"""TensorFuzz's NaN experiment: from one seed image, find a non-finite loss."""

import jax.numpy as jnp

from benchmarks import common, mnist
from jfuzz import coverage, domains, strategies

RADII = (2.0, 1.5, 1.0, 0.8, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)


def methods():
    summed_logits = coverage.output(lambda y: jnp.abs(y[1]).sum())
    return {
        "guided()": strategies.guided(),
        "tensorfuzz()": strategies.tensorfuzz(coverage=summed_logits),
        "uniform()": strategies.uniform(),
        "seed_noise()": strategies.seed_noise(),
        "random_walk()": strategies.random_walk(),
    }


def first_findings(problem, domain, strategy, keys, executions):
    fn, seeds, params = problem
    runner = common.Runner(fn, seeds, params=params, domain=domain, strategy=strategy)
    results = [runner.run(key, executions=executions, findings=1) for key in range(keys)]
    return [r.findings[0].execution if r.findings else None for r in results]


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--balls", action="store_true", help="the least L-infinity radius instead")
    options = parser.parse_args()
    problem = mnist.nan_problem(100 if options.quick else 35_000)
    common.print_machine()
    rows = []
    for name, strategy in methods().items():
        if not options.balls:
            keys, executions = (1, 2048) if options.quick else (10, 1_000_000)
            found = first_findings(problem, domains.box(-1, 1), strategy, keys, executions)
            hits = [n for n in found if n]
            worst = max(hits) if len(hits) == keys else None
            rows.append(
                (name, f"{len(hits)} of {keys}", *map(common.count, (common.median(found), worst)))
            )
            continue
        least = "–"
        for radius in RADII[: 1 if options.quick else None]:
            ball = domains.ball(radius, within=domains.box(-1, 1))
            if common.median(first_findings(problem, ball, strategy, 3, 200_000)) is None:
                break
            least = radius
        rows.append((name, least))
    header = (
        ["least radius, 2 keys of 3"] if options.balls else ["keys", "median executions", "most"]
    )
    common.print_table(["strategy", *header], rows)


if __name__ == "__main__":
    main()
