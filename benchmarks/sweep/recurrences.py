"""Optimizers as their papers define them, for one parameter, in mpmath's numbers.

Each gives its last update at a learning rate of 1, for gradients that repeat.
"""

import itertools

from mpmath import mp, mpf

__all__ = "ema adam radam adabelief adamax adagrad rmsprop adadelta rprop".split()
_B1, _B2 = mpf("0.9"), mpf("0.999")


def _repeated(gradients, steps):
    return list(itertools.islice(itertools.cycle(gradients), steps))


def _decayed(values, decay):
    """The moving average after each value, from 0."""
    return list(itertools.accumulate(values, lambda m, x: x + decay * (m - x), initial=0))[1:]


def ema(g, steps, decay):
    return _decayed(_repeated(g, steps), decay)[-1] / (1 - decay**steps)


def adam(g, steps, b2=_B2):
    return -ema(g, steps, _B1) / (mp.sqrt(ema(g * g, steps, b2)) + 1e-8)


def radam(g, steps, b2):
    limit = 2 / (1 - b2) - 1
    length = limit - 2 * steps * b2**steps / (1 - b2**steps)
    if length < 5:  # Optax's default threshold.
        return -ema(g, steps, _B1)
    share = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    return mp.sqrt(share) * adam(g, steps, b2)


def adabelief(g, steps):
    seen = _repeated(g, steps)
    surprises = [(x - m) ** 2 + 1e-16 / (1 - _B2) for x, m in zip(seen, _decayed(seen, _B1))]
    return -ema(g, steps, _B1) / (mp.sqrt(ema(surprises, steps, _B2)) + 1e-16)


def adamax(g, steps):
    largest = 0
    for x in _repeated(g, steps):
        largest = max(abs(x) + 1e-8, _B2 * largest)
    return -ema(g, steps, _B1) / largest


def adagrad(g, steps):
    seen = _repeated(g, steps)
    return -seen[-1] / mp.sqrt(0.1 + sum(x * x for x in seen) + 1e-7)


def rmsprop(g, steps, centered=False):
    seen = _repeated(g, steps)
    square, mean = _decayed([x * x for x in seen], _B1)[-1], _decayed(seen, _B1)[-1]
    return -seen[-1] / mp.sqrt(square - centered * mean**2 + 1e-8)


def adadelta(g, steps):
    gradients = updates = 0
    for x in _repeated(g, steps):
        gradients = _B1 * gradients + (1 - _B1) * x * x
        update = mp.sqrt((updates + 1e-6) / (gradients + 1e-6)) * x
        updates = _B1 * updates + (1 - _B1) * update**2
    return -update


def rprop(g, steps):
    size, before = mpf(1), 0
    for x in _repeated(g, steps):
        if x * before:
            size = min(size * 1.2, 50) if x * before > 0 else max(size / 2, 1e-6)
        before = 0 if x * before < 0 else x
    return -size * mp.sign(before)
