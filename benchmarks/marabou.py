"""Marabou (Wu et al., CAV 2024) on a dense ReLU network, with its default options.

It needs maraboupy, which has wheels up to Python 3.11.
"""

import os
import signal
import warnings

import numpy as np

_STATUSES = {10: "proved", 11: "refuted", -signal.SIGPROF: "unknown"}


def decide(layers, regions, low, high, seconds):
    """Refuted if some input in the box has `A @ y <= b` for one of the `(A, b)` regions.

    Marabou's own limit is wall time, in whole seconds. A child process can be ended after
    `seconds` of CPU time, so that a busy machine doesn't count against it.
    """
    with warnings.catch_warnings(action="ignore"):  # About missing parsers, and JAX's threads.
        from maraboupy import Marabou, MarabouCore

        child = os.fork()
    if child:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code not in _STATUSES:
            print(f"Marabou failed with exit code {code}, which counts as unknown.")
        return _STATUSES.get(code, "unknown")
    code = 1
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        options = Marabou.createOptions(verbosity=0)
        queries = (_query(MarabouCore, layers, region, low, high) for region in regions)
        answers = (MarabouCore.solve(query, options, "")[0] for query in queries)
        code = {"unsat": 10, "sat": 11}[next((a for a in answers if a != "unsat"), "unsat")]
    finally:
        os._exit(code)


def cpu_seconds():
    """Of this process and of the children that have ended."""
    return sum(os.times()[:4])


def _query(core, layers, region, low, high):
    query = core.InputQuery()
    query.setNumberOfVariables(len(low) + 2 * sum(len(b) for _, b in layers) - len(layers[-1][1]))

    def constrain(kind, variables, weights, scalar):
        equation = core.Equation(kind)
        for variable, weight in zip(variables, weights):
            if weight:
                equation.addAddend(float(weight), variable)
        equation.setScalar(float(scalar))
        query.addEquation(equation)

    current = range(len(low))
    for variable in current:
        query.markInputVariable(variable, variable)
        query.setLowerBound(variable, low[variable])
        query.setUpperBound(variable, high[variable])
    for number, (kernel, bias) in enumerate(layers, 1):
        sums = range(current.stop, current.stop + len(bias))
        for variable, weights, offset in zip(sums, np.transpose(kernel), bias):
            constrain(core.Equation.EQ, [*current, variable], [*weights, -1], -offset)
        current = sums
        if number < len(layers):
            current = range(sums.stop, sums.stop + len(bias))
            for before, after in zip(sums, current):
                core.addReluConstraint(query, before, after)
                query.setLowerBound(after, 0)
    for number, variable in enumerate(current):
        query.markOutputVariable(variable, number)
    for weights, bound in zip(*region):
        constrain(core.Equation.LE, current, weights, bound)
    return query
