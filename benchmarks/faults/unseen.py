"""Model-written cases of the same kinds, written after the search and first run untuned."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import relu, sigmoid

from benchmarks.faults import deep, shallow
from benchmarks.faults.deep import _against_fixed, _Range, _scored, _Table, _tabular

CASES: list[shallow.Case] = []


def _case(mechanism, kind="value"):
    def register(build):
        name = build.__name__.lstrip("_")
        rng = np.random.default_rng(list(name.encode()))
        model, box, fields = build(rng)
        CASES.append(
            shallow.Case(
                name=name,
                source="",
                mechanism=mechanism,
                kind=kind,
                fn=lambda x: model(x, False),
                fixed=lambda x: model(x, True),
                seeds={k: r.draw(rng, shallow.N_SEEDS, 0.7) for k, r in box.items()},
                low={k: r.low for k, r in box.items()},
                high={k: r.high for k, r in box.items()},
                witness=None,
                **fields,
            )
        )

    return register


@_case("Two learned embeddings coincide, and the kernel matrix has no Cholesky factor.")
def _deep_kernel_cholesky(rng):
    table = _Table(rng, 6, 12)
    net = _scored(rng, deep._resmlp(rng, 12, 6, width=24, depth=3), table)

    def model(x, fix):
        z = net(x["h"])
        kernel = jnp.exp(-shallow._sq_dists(z, z)) + (1e-3 if fix else 0) * jnp.eye(6)
        return jnp.log(jnp.diag(jnp.linalg.cholesky(kernel))).sum()

    return model, {"h": table}, {}


@_case("A one-pass variance goes negative when eight outputs nearly agree on a large offset.")
def _one_pass_variance(rng):
    table, net = _tabular(rng, 8)

    def model(x, fix):
        z = 30 + net(x["h"])
        variance = z.var() if fix else jnp.mean(z * z) - z.mean() ** 2
        return (z - z.mean()) * lax.rsqrt(variance + 1e-6)

    return model, {"h": table}, {}


@_case("Three nested conditions guard a branch that takes the log of a negative number.")
def _nested_conditions(rng):
    table, net = _tabular(rng, 4)

    def model(x, fix):
        z = net(x["h"])
        third = lambda: lax.cond(
            jnp.abs(z[2] - 1) < 0.05, lambda: jnp.log(jnp.abs(z[3]) + 1 if fix else z[3] + 2), z.sum
        )
        return lax.cond(z[0] > 3, lambda: lax.cond(z[1] < -3, third, z.max), z.min)

    return model, {"h": table}, {}


@_case("Two integer equalities together make a count zero.")
def _integer_conjunction(rng):
    def model(x, fix):
        a, b, c = x["n"]
        empty = (7 * a + b == 912_345) & (c % 977 == 13)
        return x["total"] / (jnp.where(empty, 0, 3) + fix)

    return model, {"n": _Range(np.zeros(3), 200_000, np.int32), "total": _Range(1, 2)}, {}


@_case(
    "Nearly all rows of a float input are routed to one expert, whose buffer is too small.",
    "differs",
)
def _float_routing_overflow(rng):
    table = _Table(rng, 24, 6)
    net = _scored(rng, deep._resmlp(rng, 6, 6, width=16, depth=2), table)

    def model(x, fix):
        expert = jnp.argmax(net(x["h"]), -1)
        hot = jax.nn.one_hot(expert, 6, dtype=jnp.int32)
        slot = jnp.sum(hot * jnp.cumsum(hot, 0), -1) - 1
        return jnp.zeros((6, 24 if fix else 21)).at[expert, slot].set(1).sum()

    return model, {"h": table}, _against_fixed(model)


@_case("A product of survival rates underflows late in a long loop, and is then a divisor.")
def _late_underflow_in_while(rng):
    table, net = _tabular(rng, 2)

    def model(x, fix):
        z = net(x["h"])
        rate, steps = sigmoid(1 - 0.5 * z[0]), 40 + 4 * z[1]
        step = lambda s: (s[0] + 1, s[1] * rate, s[2] + 1e-30 / (s[1] + 1e-30 * fix))
        return lax.while_loop(lambda s: s[0] < steps, step, (0.0, 1.0, 0.0))[2]

    return model, {"h": table}, {}


@_case("A prompt drives one pooled channel of a transformer past the range of float16.")
def _token_half_overflow(rng):
    ids = deep._tokens(12, 500)
    net = _scored(rng, deep._transformer(rng, 500, 12, 4), ids)

    def model(x, fix):
        pooled = (9.5 * net(x["ids"]).sum(0)).astype(jnp.float32 if fix else jnp.float16)
        return pooled * pooled

    return model, {"ids": ids}, {}


@_case("A closing tag right after an opening one leaves an empty span to average over.")
def _empty_span(rng):
    table = jnp.float32(rng.standard_normal((30_000, 4)))

    def model(x, fix):
        ids = x["ids"]
        opens, closes = ids == 17_201, ids == 23_877
        inside = (jnp.cumsum(opens) > jnp.cumsum(closes)) & ~opens
        mean = inside @ table[ids] / (inside.sum() + 1e-6 * fix)
        return jnp.where(opens[:-1].any(), mean, 0)

    return model, {"ids": deep._tokens(20, 30_000)}, {}


@_case("Spherical interpolation divides by the sine of the angle between parallel embeddings.")
def _slerp_parallel(rng):
    table, net = _tabular(rng, 16)

    def model(x, fix):
        a, b = map(deep._unit, jnp.split(net(x["h"]), 2))
        angle = jnp.arccos(jnp.clip(a @ b, -0.999, 0.999) if fix else jnp.clip(a @ b, -1, 1))
        return jnp.sin(angle / 2) * (a + b) / jnp.sin(angle)

    return model, {"h": table}, {}


@_case("Inverse-CDF sampling runs off the end when the rounded probabilities sum to under u.")
def _sampling_past_the_end(rng):
    table, net = _tabular(rng, 50)

    def model(x, fix):
        cumulative = jnp.cumsum(jax.nn.softmax(2 * net(x["h"])))
        index = jnp.sum(cumulative < sigmoid(3 * net(x["h"])[0]) * 0.9999999)
        return jnp.take(cumulative, jnp.minimum(index, 49) if fix else index)

    return model, {"h": table}, {}


@_case("Five rectified coordinates vanish together, and a heading has no gradient.", "grad")
def _heading_at_origin(rng):
    image = deep._Image(rng)
    net = _scored(rng, deep._convnet(rng, 5), image)

    def model(x, fix):
        z = jnp.maximum(2.2 + net(x["image"]), 0)
        return jnp.arctan2(z[:2].sum(), z[2:].sum() + 1e-3 * fix)

    return model, {"image": image}, {}


@_case("A multiplicative recurrence overflows float32 when its gates stay high.")
def _recurrence_explodes(rng):
    drive = _Table(rng, 48, 4)
    net = _scored(rng, deep._gru(rng, 4, 3), drive)

    def model(x, fix):
        def step(h, gate):
            h = h * (1 + gate * gate) + 1
            return jnp.minimum(h, 1e6) if fix else h, None

        h = lax.scan(step, jnp.ones(3), net(x["drive"]))[0]
        return h / (1 + h)

    return model, {"drive": drive}, {}


@_case("All forty votes of a binarised layer agree, and their log-odds are infinite.")
def _unanimous_signs(rng):
    table, net = _tabular(rng, 40, 96)

    def model(x, fix):
        share = jnp.mean(net(x["h"]) > -0.3)
        return jnp.log(share + 0.01) - jnp.log(1 - share + 0.01 * fix)

    return model, {"h": table}, {}


@_case("Three learned knots round to one bfloat16 value, and a second difference is 0 / 0.")
def _knots_round_together(rng):
    table, net = _tabular(rng, 6)

    def model(x, fix):
        knots = jnp.sort(jnp.float32(jnp.bfloat16(1.5 + 0.12 * net(x["h"]))))
        return relu(knots[3:] - 1) / (knots[3:] - knots[:-3] + 1e-3 * fix)

    return model, {"h": table}, {}
