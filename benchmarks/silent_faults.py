"""Index, overflow and gradient faults of the suite with no reference, and slow solvers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import common, faults, rivals
from benchmarks.faults import deep, shallow, unseen
from jfuzz import domains, objectives

RUNTIME = """label_out_of_range int32_mcc_overflow expert_buffer_overflow cell_list_overflow
int32_square_sum float_routing_overflow sampling_past_the_end""".split()
GRADIENT = ["custom_vjp_one_branch", "logsumexp_zero_weight"]
CASES = {case.name: case for case in (*faults.CASES, *unseen.CASES)}


def suite_row(name, strategies, keys, executions):
    case = CASES[name]
    fn, fixed, objective = case.fn, case.fixed, objectives.runtime_error()
    if case.primal:
        fn, fixed, objective = case.primal, case.fixed.__wrapped__, objectives.wrong_gradient()
    options = dict(objective=objective, domain=domains.box(case.low, case.high))
    fails = lambda x: shallow.fails(case, x)  # By the reference, which the search never sees.
    if name == "int32_mcc_overflow":  # The subtraction can undo a wrap, and the reference miss it.
        fails = lambda x: max(int(x[0]) * int(x[1]), int(x[2]) * int(x[3])) >= 2**31
    control = min(executions, 16_000)
    found = rivals.cells(strategies, fn, case.seeds, fails, keys, executions, **options)
    return [name, *found, rivals.false_alarms(fixed, case.seeds, control, **options)]


def kepler():
    """Newton's method for Kepler's equation, with its orbit from a network. Usually 3 steps."""
    rng = np.random.default_rng(0)
    table, net = deep._tabular(rng, 2)

    def steps(x):
        z = net(x)
        e, mean = 0.999 * jax.nn.sigmoid(0.8 * z[0] - 0.7), np.pi * jax.nn.sigmoid(0.6 * z[1])

        def step(state):
            angle, _, n = state
            move = (angle - e * jnp.sin(angle) - mean) / (1 - e * jnp.cos(angle))
            return angle - move, jnp.abs(move), n + 1

        return lax.while_loop(lambda s: (s[1] > 1e-5) & (s[2] < 20), step, (mean, 1.0, 0))

    return steps, table.draw(rng, 16, 0.7), domains.box(table.low, table.high), 20


def power_iteration():
    """The main axis of 32 points, which is slow to settle where two axes nearly tie."""
    stretch = np.float32([3, 1, 1, 0.5, 0.5, 0.5])

    def steps(points):
        matrix = (points * stretch).T @ (points * stretch) + 1e-3 * jnp.eye(6)

        def step(state):
            new = matrix @ state[0] / jnp.linalg.norm(matrix @ state[0])
            return new, jnp.abs(new - state[0]).max(), state[2] + 1

        start = jnp.ones(6) / 6**0.5, 1.0, 0
        return lax.while_loop(lambda s: (s[1] > 1e-5) & (s[2] < 500), step, start)

    seeds = np.float32(np.random.default_rng(0).uniform(-1, 1, (16, 32, 6)))
    return steps, seeds, domains.box(-1, 1), 500


def solver_row(make, strategies, keys, executions):
    steps, seeds, domain, cap = make()
    counted = jax.jit(lambda x: steps(x)[2])
    options = dict(objective=objectives.too_many_iterations(cap - 1), domain=domain)
    fn, fails = (lambda x: steps(x)[0]), (lambda x: counted(x) == cap)
    usual = max(int(counted(seed)) for seed in seeds)
    found = rivals.cells(strategies, fn, seeds, fails, keys, executions, **options)
    return [f"{make.__name__}, {cap} iterations (seeds: up to {usual})", *found, ""]


def main():
    parser = common.parser(__doc__)
    solvers = {make.__name__: make for make in (kepler, power_iteration)}
    names = [*RUNTIME, *GRADIENT, *solvers]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--executions", type=int, default=50_000)
    parser.add_argument("--keys", type=int, default=3)
    options = rivals.parser_options(parser)
    if options.quick:
        options.cases, options.keys, options.executions = ["int32_mcc_overflow"], 1, 2048
    common.print_machine()
    print(f"Median executions (keys that found it within {options.executions:,})\n")
    budget, rows = (options.strategies, options.keys, options.executions), []
    for name in options.cases:
        rows.append(
            solver_row(solvers[name], *budget) if name in solvers else suite_row(name, *budget)
        )
        print(*rows[-1], flush=True)
        jax.clear_caches()
    common.print_table(["case", *options.strategies, "findings when repaired"], rows)


if __name__ == "__main__":
    main()
