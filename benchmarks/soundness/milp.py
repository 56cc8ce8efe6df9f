"""Dense ReLU networks and their exact minima by HiGHS. It shares no code with jfuzz."""

import jax
import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp


def network(layers, x):
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def in_float64(layers, x):
    x = np.float64(x)
    for kernel, bias in layers[:-1]:
        x = np.maximum(x @ kernel + bias, 0)
    return x @ layers[-1][0] + layers[-1][1]


def random_layers(rng, widths, kind="normal"):
    """`"ties"` draws small integers. `"scaled"` spreads the same function over 24 decades."""
    draw = (lambda size: rng.integers(-2, 3, size)) if kind == "ties" else rng.standard_normal
    layers = [
        [np.float32(draw(shape)), np.float32(draw(shape[1]))] for shape in zip(widths, widths[1:])
    ]
    plain = [tuple(layer) for layer in layers]
    if kind == "scaled":
        for before, after in zip(layers, layers[1:]):
            scale = np.float32(2.0 ** rng.integers(-40, 41, len(before[1])))
            before[:], after[0] = (before[0] * scale, before[1] * scale), after[0] / scale[:, None]
    return [tuple(layer) for layer in layers], plain


def least(layers, weights, low, high):
    return lowest(layers, weights, low, high)[0]


def lowest(layers, weights, low, high):
    """The minimum over the box of the greatest row of `weights @ output`, and where it is."""
    hidden = sum(len(bias) for _, bias in layers[:-1])
    unit, start = np.eye(len(low) + 2 * hidden + 1), len(low)
    lower, upper, whole = [*low], [*high], [0] * len(low)
    values, constraints = unit[:start], []
    for kernel, bias in layers[:-1]:
        kernel, size = np.float64(kernel), len(bias)
        most = np.maximum(np.abs(low), np.abs(high)) @ np.abs(kernel) + np.abs(bias) + 1
        sums, values = kernel.T @ values, unit[start : start + size]
        active = most[:, None] * unit[start + size : start + 2 * size]
        constraints += [
            LinearConstraint(values - sums, lb=bias),
            LinearConstraint(values - sums + active, ub=bias + most),
            LinearConstraint(values - active, ub=0),
        ]
        lower, upper = lower + [0] * 2 * size, [*upper, *most, *[1] * size]
        whole, start, low, high = whole + [0] * size + [1] * size, start + 2 * size, 0 * most, most
    kernel, bias = map(np.float64, layers[-1])
    constraints.append(LinearConstraint(unit[-1] - weights @ kernel.T @ values, lb=weights @ bias))
    bounds = Bounds([*lower, -np.inf], [*upper, np.inf])
    options = {"integrality": [*whole, 0], "bounds": bounds, "options": {"mip_rel_gap": 1e-9}}
    solution = milp(unit[-1], constraints=constraints, **options)
    assert solution.success
    return solution.fun, solution.x[: len(layers[0][0])]
