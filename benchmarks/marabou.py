"""Marabou (Wu et al., CAV 2024) on a dense ReLU network, with its default options.

It needs maraboupy, which has wheels up to Python 3.11.
"""

import math
import time
import warnings

import numpy as np


def decide(layers, regions, low, high, seconds):
    """ "refuted" if some input in the box has `A @ y <= b` for one of the `(A, b)` regions."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About parsers that are not installed.
        from maraboupy import Marabou, MarabouCore

    deadline = time.process_time() + seconds
    for region in regions:
        if (left := deadline - time.process_time()) <= 0:
            return "unknown"
        options = Marabou.createOptions(timeoutInSeconds=math.ceil(left), verbosity=0)
        answer = MarabouCore.solve(_query(MarabouCore, layers, region, low, high), options, "")[0]
        if answer != "unsat":
            return "refuted" if answer == "sat" else "unknown"
    return "proved"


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
