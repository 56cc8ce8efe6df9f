"""Ten model-written programs, each with the mechanism of one public bug report.

The sizes, weights and domains are invented, so the programs say nothing about the reporters' code.
The lines marked "at fault" are model-labelled, and were marked before jfuzz ran on them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

import jfuzz
from jfuzz import domains, objectives

SEEDS = 4


@dataclasses.dataclass(frozen=True)
class Case:
    fn: Callable
    seeds: object
    options: dict  # for jfuzz.run
    witness: object  # never shown to the search
    fails: Callable  # (x, params) -> bool, without jfuzz
    witness_params: object = None


@dataclasses.dataclass(frozen=True)
class Report:
    source: str
    build: Callable

    def case(self, repaired=False):
        return self.build(np.random.default_rng(0), repaired)

    def lines_at_fault(self):
        lines, first = inspect.getsourcelines(self.build)
        return {first + i for i, line in enumerate(lines) if line.endswith("# at fault\n")}


REPORTS: dict[str, Report] = {}


def _report(source):
    def register(build):
        REPORTS[build.__name__.lstrip("_")] = Report(source, build)

    return register


def _uniform(rng, low, high, *shape):
    return rng.uniform(low, high, shape).astype(np.float32)


def _weights(rng, rows, columns):
    return (rng.standard_normal((rows, columns)) / rows**0.5).astype(np.float32)


def _finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def _apart(a, b):
    return not np.allclose(a, b, rtol=1e-4, atol=1e-5)


@_report("https://github.com/flashinfer-ai/flashinfer/pull/5090")
def _tail_block_scores_zero(rng, repaired):
    """Attention reads keys in blocks of 64. Zeros fill the last one, and each gets a score of 0."""
    block = 64

    def attend(query, keys, values):
        spare = -len(keys) % block
        real = (jnp.arange(len(keys) + spare) < len(keys)).reshape(-1, block)
        keys = jnp.pad(keys, ((0, spare), (0, 0))).reshape(-1, block, 4)  # at fault
        values = jnp.pad(values, ((0, spare), (0, 0))).reshape(-1, block, 4)

        def add_block(sums, tile):
            top, total, out = sums
            scores = tile[0] @ query  # at fault
            if repaired:
                scores = jnp.where(tile[2], scores, -jnp.inf)
            new_top = jnp.maximum(top, scores.max())
            weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)  # at fault
            return (new_top, total * fade + weights.sum(), out * fade + weights @ tile[1]), None

        (_, total, out), _ = lax.scan(add_block, (-1e30, 0.0, jnp.zeros(4)), (keys, values, real))
        return out / total

    def plain(query, keys, values):
        return jax.nn.softmax(keys @ query) @ values

    def fails(x, _):
        weights = np.exp(np.float64(x[1]) @ x[0])
        return _apart(attend(*x), weights @ x[2] / weights.sum())

    def draw(length, *count):
        return tuple(_uniform(rng, -1, 1, *count, *s) for s in ((4,), (length, 4), (length, 4)))

    unit = domains.box(-1, 1)
    cache = domains.arrays((domains.size(64, 256), 4), unit)
    options = {"domain": (unit, cache, cache), "objective": objectives.differs_from(plain)}
    return Case(attend, draw(128, SEEDS), options, draw(100), fails)


@_report("https://github.com/huggingface/peft/issues/3620")
def _last_token_by_count(rng, repaired):
    """A classifier finds its last token by counting, which is wrong with padding on the left."""
    table, head = jnp.asarray(_weights(rng, 200, 8) * 14), _weights(rng, 8, 3)

    def classify(ids, mask):
        vectors = table[ids]
        states = jnp.tanh(vectors + 0.3 * jnp.cumsum(vectors * mask[:, None], axis=0))
        if repaired:
            last = jnp.argmax(jnp.arange(len(mask)) * mask)
        else:
            last = mask.sum() - 1  # at fault
        return states[last] @ head

    def fails(x, _):
        text = x["ids"][x["mask"]]
        return _apart(classify(**x), classify(text, np.ones(len(text), bool)))

    ids = rng.integers(1, 200, (SEEDS, 12), np.int32) * (np.arange(12) < np.c_[[5, 8, 10, 12]])
    witness = np.int32([0] * 9 + [7, 8, 9])
    options = {
        "domain": {
            "ids": domains.tokens(200, pad=0),
            "mask": domains.derived(lambda x: x["ids"] != 0),
        },
        "objective": objectives.depends_on(lambda x: {"ids": ~x["mask"]}),
    }
    seeds = {"ids": ids, "mask": ids != 0}
    return Case(classify, seeds, options, {"ids": witness, "mask": witness != 0}, fails)


@_report("https://github.com/josdejong/mathjs/issues/2967")
def _complex_tanh_overflows(rng, repaired):
    """A line's impedance takes tanh as a ratio of exponentials, which overflow if it is lossy."""

    def tanh(z):
        if repaired:
            return jnp.tanh(z)
        rising, falling = jnp.exp(z), jnp.exp(-z)  # at fault
        return (rising - falling) / (rising + falling)  # at fault

    def impedance(series, shunt):
        return jnp.sqrt(series / shunt) * tanh(jnp.sqrt(series * shunt))

    def draw():
        return _uniform(rng, 1, 10, SEEDS, 6) + 1j * _uniform(rng, 1, 10, SEEDS, 6)

    witness = np.full(6, 95 + 1j, np.complex64), np.full(6, 95 + 1j, np.complex64)
    options = {"domain": domains.box(0.5 - 100j, 100 + 100j)}
    fails = lambda x, _: not _finite(jax.jit(impedance)(*x))
    return Case(impedance, (draw(), draw()), options, witness, fails)


@_report("https://github.com/dimforge/nalgebra/issues/494")
def _pitch_past_one(rng, repaired):
    """Near gimbal lock, rounding takes the sine of a unit quaternion's pitch just past 1."""

    def euler_angles(quaternion):
        w, x, y, z = quaternion
        sine = 2 * (w * y - x * z)
        if repaired:
            sine = jnp.clip(sine, -1, 1)
        pitch = jnp.arcsin(sine)  # at fault
        roll = jnp.arctan2(2 * (w * x + y * z), w * w - x * x - y * y + z * z)
        yaw = jnp.arctan2(2 * (w * z + x * y), w * w + x * x - y * y - z * z)
        return jnp.stack([roll, pitch, yaw])

    seeds = np.float32([1, 0, 0, 0]) + _uniform(rng, -0.3, 0.3, SEEDS, 4)
    seeds /= np.linalg.norm(seeds, axis=1, keepdims=True)
    witness = np.float32([0.7071068, 0, 0.7071068, 0])
    fails = lambda x, _: not _finite(jax.jit(euler_angles)(x))
    return Case(euler_angles, seeds, {"domain": domains.sphere()}, witness, fails)


@_report("https://github.com/matousc89/padasip/issues/5")
def _filter_winds_up(rng, repaired):
    """Recursive least squares forgets at each step, so in silence its covariance overflows."""
    memory, steps = 0.98, 6000

    def adapt(state, sample):
        taps, covariance = state
        spread = covariance @ sample["x"]
        gain = spread / (memory + sample["x"] @ spread)
        error = sample["wanted"] - taps @ sample["x"]
        keep = jnp.eye(3) - jnp.outer(gain, sample["x"])
        covariance = keep @ covariance @ keep.T + memory * jnp.outer(gain, gain)
        if repaired:
            covariance = covariance / jnp.where(jnp.trace(covariance) < 100, memory, 1)
        else:
            covariance = covariance / memory  # at fault
        return (taps + gain * error, covariance), error

    start = np.zeros(3, np.float32), np.eye(3, dtype=np.float32)

    def fails(x, _):
        samples = jax.tree.map(lambda a: np.resize(a, (steps, *a.shape[1:])), x)
        return not _finite(lax.scan(adapt, start, samples))

    seeds = {"x": _uniform(rng, -1, 1, SEEDS, 16, 3), "wanted": _uniform(rng, -1, 1, SEEDS, 16)}
    witness = jax.tree.map(lambda a: np.zeros_like(a[0]), seeds)
    options = {"params": start, "domain": domains.box(-1, 1)}
    return Case(jfuzz.rollout(adapt, steps=steps), seeds, options, witness, fails)


@_report("https://github.com/ricky40403/DSQ/issues/4")
def _softness_below_zero(rng, repaired):
    """A soft quantizer takes a logarithm of its learned softness, which nothing keeps above 0."""

    class SoftQuantized(nnx.Module):
        def __init__(self, softness, rngs):
            self.linear = nnx.Linear(16, 16, rngs=rngs)
            self.softness = nnx.Param(jnp.float32(softness))

        def __call__(self, x):
            softness = self.softness[...]
            if repaired:
                softness = jnp.clip(softness, 1e-3, 0.5)
            sharpness = jnp.log(2 / softness - 1)  # at fault
            h = self.linear(x)
            cell = jnp.floor(h) + 0.5
            return cell + 0.5 * jnp.tanh(sharpness * (h - cell)) / (1 - softness)

    def network(*softnesses):
        rngs = nnx.Rngs(0)
        return nnx.Sequential(*(SoftQuantized(s, rngs) for s in softnesses))

    def forward(model, x):
        return model(x)

    options = {
        "params": network(0.3, 0.04, 0.2),
        "params_domain": domains.ball(0.05),
        "domain": domains.fixed(),
    }
    seeds = _uniform(rng, -1, 1, SEEDS, 16)
    fails = lambda x, model: not _finite(model(x))
    return Case(forward, seeds, options, seeds[0], fails, network(0.3, -0.005, 0.2))


@_report("https://github.com/pytorch/audio/issues/994")
def _floor_from_loudest_row(rng, repaired):
    """Decibels are cut off 80 below the peak of the whole batch, and not of each clip."""

    def decibels(clips):
        power = jnp.abs(jnp.fft.rfft(clips)) ** 2
        level = 10 * jnp.log10(jnp.maximum(power, 1e-10))
        if repaired:
            peak = level.max(axis=1, keepdims=True)
        else:
            peak = level.max()  # at fault
        return jnp.maximum(level, peak - 80)

    def fails(clips, _):
        """Beside the other clips, silence or full scale, each clip must come out the same."""
        others = np.arange(len(clips))[:, None]
        return any(
            _apart(decibels(clips)[i], decibels(np.where(others == i, clips, fill))[i])
            for i in range(len(clips))
            for fill in np.float32([0, 1])
        )

    seeds = _uniform(rng, -0.1, 0.1, SEEDS, 4, 32)
    seeds[..., 0] = 0.9  # a click, so that no frequency is silent
    witness = seeds[0] * np.float32([[1], [1e-5], [1], [1]])
    options = {"domain": domains.box(-1, 1), "objective": objectives.rows_mix()}
    return Case(decibels, seeds, options, witness, fails)


@_report("https://github.com/huggingface/transformers/issues/15199")
def _mask_not_low_enough(rng, repaired):
    """Later positions get a score of -10,000, so they win where the real scores are lower still."""
    to_query, to_key, to_value = (_weights(rng, 8, 8) for _ in range(3))

    def attention(h):
        scores = 3 * (h @ to_query) @ (h @ to_key).T
        earlier = jnp.tril(jnp.ones(scores.shape, bool))
        if repaired:
            scores = jnp.where(earlier, scores, -jnp.inf)
        else:
            scores = jnp.where(earlier, scores, -1e4)  # at fault
        return jax.nn.softmax(scores) @ (h @ to_value)

    def fails(h, _):
        """Each position must come out the same without those after it."""
        return any(_apart(attention(h)[:n], attention(h[:n])) for n in range(1, len(h)))

    corners = np.float32(20 * (2 * ((np.arange(256)[:, None] >> np.arange(8)) & 1) - 1))
    seeds = _uniform(rng, -2, 2, SEEDS, 6, 8)
    witness = seeds[0].copy()
    witness[0] = corners[((corners @ to_query) * (corners @ to_key)).sum(1).argmin()]
    options = {"domain": domains.box(-20, 20), "objective": objectives.sees_future()}
    return Case(attention, seeds, options, witness, fails)


@_report("https://github.com/sogno-platform/dpsim/pull/520")
def _nan_mismatch_converges(rng, repaired):
    """A power flow goes on while its mismatch is over a tolerance, and a NaN is not."""
    resistance = np.float32(0.055) * np.minimum.outer(*[np.arange(1, 4, dtype=np.float32)] * 2)

    def sweep(voltage, load):
        return jnp.sqrt(1 - 2 * voltage * (resistance @ (load / voltage)) / (1 + voltage) * 2)

    def power_flow(load):
        def unsettled(mismatch):
            if repaired:
                return ~jnp.isfinite(mismatch) | (mismatch > 1e-5)
            return mismatch > 1e-5  # at fault

        def improve(state):
            _, voltage, _, count = state
            better = sweep(voltage, load)
            return voltage, better, jnp.abs(better - voltage).max(), count + 1

        start = jnp.ones(3), jnp.ones(3), 1.0, 0
        going = lambda state: unsettled(state[2]) & (state[3] < 50)
        voltage, _, mismatch, _ = lax.while_loop(going, improve, start)
        converged = ~unsettled(mismatch)
        return jnp.where(converged, voltage, 0), converged

    def fails(load, _):
        voltage, converged = jax.jit(power_flow)(load)
        return bool(converged) and not np.abs(sweep(voltage, load) - voltage).max() < 1e-3

    options = {"domain": domains.box(0, 2), "objective": objectives.hidden_nan()}
    seeds = _uniform(rng, 0.1, 0.6, SEEDS, 3)
    return Case(power_flow, seeds, options, np.float32([2, 2, 2]), fails)


@_report("https://github.com/patrick-kidger/optimistix/issues/44")
def _newton_overshoots(rng, repaired):
    """Newton's method seeks a steady state on a log scale, and a long step overflows the rates."""
    import optimistix

    def net_rate(log_amount, rates):
        return jnp.exp(rates["made"] - log_amount) - jnp.exp(rates["lost"])

    def steady_state(rates):
        if repaired:
            solver = optimistix.Bisection(rtol=1e-4, atol=1e-4, flip=True)
            bounds = {"lower": -8.0, "upper": 8.0}
        else:
            solver, bounds = optimistix.Newton(rtol=1e-4, atol=1e-4), None  # at fault
        find = functools.partial(optimistix.root_find, options=bounds)
        return find(net_rate, solver, jnp.zeros(()), rates).value  # at fault

    def fails(rates, _):
        try:
            return not _finite(jax.block_until_ready(steady_state(jax.device_put(rates))))
        except RuntimeError:
            return True

    seeds = {name: _uniform(rng, -0.5, 0.5, SEEDS) for name in ("made", "lost")}
    witness = {"made": np.float32(-2.5), "lost": np.float32(2.5)}
    return Case(steady_state, seeds, {"domain": domains.box(-2.5, 2.5)}, witness, fails)
