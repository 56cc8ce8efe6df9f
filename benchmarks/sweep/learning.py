"""Optax's optimizers over many steps, its losses and projections, Flax's layers, and RLax."""

from benchmarks.sweep.entries import (
    BIT,
    PLACE,
    SCALE,
    UNIT,
    Range,
    above,
    named,
    whole,
    within,
)

GRADIENTS = within(100)[2]
LENGTH = range(1, 4)


def optimizer(name, call, exact, steps, dtypes=("float32", "bfloat16"), **options):
    return [
        named(f"optax.{name}.{dtype}", f"last_update(optax.{call}, g, {steps})",
              exact.format(steps), dtype=dtype, gradients=False, g=GRADIENTS, **options)
        for dtype in dtypes
    ]  # fmt: skip


# fmt: off
OPTIMIZERS = [
    *optimizer("adam", "adam(1.0)", "adam(g, {})", 3000),
    *optimizer("adagrad", "adagrad(1.0)", "adagrad(g, {})", 1000),
    *optimizer("ema", "ema(0.99)", "ema(g, {}, mpf('0.99'))", 1000),
    *optimizer("rmsprop", "rmsprop(1.0)", "rmsprop(g, {})", 200, ["bfloat16"]),
    *optimizer("rmsprop_centered", "rmsprop(1.0, centered=True)", "rmsprop(g, {}, True)", 200,
               ["float32"]),
    *optimizer("adabelief", "adabelief(1.0)", "adabelief(g, {})", 1000, ["float32"]),
    *optimizer("adamax", "adamax(1.0)", "adamax(g, {})", 1000, ["float32"]),
    *optimizer("adadelta", "adadelta(1.0)", "adadelta(g, {})", 200, ["float32"]),
    *optimizer("radam", "radam(1.0, b2=b)", "radam(g, {}, b)", 4, ["float32"],
               b=Range(0.9, 0.9999, (0.9, 0.999))),
    *optimizer("rprop", "rprop(1.0)", "rprop(g, {})", 4, ["float32"], by_formula=True),
]

OPTAX = [
    named("optax.clip_by_global_norm.float16", "optax.clip_by_global_norm(1.0).update(g, ())[0]",
          "g / max(1, norm(g))", g=within(1e4)[3], dtype="float16", gradients=False),
    named("optax.triplet_margin_loss",
          "optax.losses.triplet_margin_loss(a, p, n, norm_degree=k)",
          "max(0, 1 + (sum(abs(a - p)**k) + 1e-6)**(one / k)"
          " - (sum(abs(a - n)**k) + 1e-6)**(one / k))",
          a=PLACE[2], p=PLACE[2], n=PLACE[2], k=whole(1, 4), gradients=False, by_formula=True),
    named("optax.projection_simplex", "optax.projections.projection_simplex(x)", "sparsemax(x)",
          x=PLACE[3]),
    # The nearest point isn't unique where an element is 0, but its magnitudes are.
    named("optax.projection_l1_sphere", "abs(optax.projections.projection_l1_sphere(x))",
          "sparsemax(abs(x))", x=PLACE[3], gradients=False, by_formula=True),
    named("optax.projection_l2_ball", "optax.projections.projection_l2_ball(x, r)",
          "x * r / max(r, norm(x))", x=PLACE[3], r=SCALE),
]

FLAX = [
    named("nn.dot_product_attention.masked",
          "nn.dot_product_attention(q[None, None], k[:, None], v[:, None, None],"
          " mask=keep.at[0].set(1))[0, 0]",
          "attention(q[None], kept(k, keep[1:])) @ kept(v, keep[1:])", gradients=False,
          q=PLACE[2], k=PLACE[LENGTH, 2], v=PLACE[LENGTH], keep=BIT[LENGTH], by_formula=True),
    named("nnx.dot_product_attention.causal",
          "nnx.dot_product_attention(q[:, None], k[:, None], k[:, None], is_causal=True)",
          "[attention(q[[n]], k[:n + 1]) @ k[:n + 1] for n in range(len(q))]",
          q=PLACE[LENGTH, 2], k=PLACE[LENGTH, 2], gradients=False, by_formula=True),
    named("nn.dot_product_attention_weights.float16",
          "nn.dot_product_attention_weights(q[:, None], k[:, None], force_fp32_for_softmax=True)",
          "attention(q, k)", q=within(300)[1, 2], k=within(300)[2, 2],
          dtype="float16", gradients=False),
    named("nn.LayerNorm.masked",
          "layer(nn.LayerNorm(use_fast_variance=False), x, mask=keep == 1)",
          "(x - mean(x[keep == 1])) / sqrt(var(x[keep == 1]) + 1e-6)",
          x=PLACE[LENGTH], keep=BIT[LENGTH], gradients=False, by_formula=True),
    named("nn.GroupNorm.masked",
          "layer(nn.GroupNorm(1), x[None], mask=keep.at[0].set(1)[None] == 1)",
          "(x - mean(kept(x, keep[1:]))) / sqrt(var(kept(x, keep[1:])) + 1e-6)",
          x=PLACE[3], keep=BIT[3], gradients=False),
    named("nn.RMSNorm.bfloat16", "layer(nn.RMSNorm(dtype=x.dtype), x)",
          "x / sqrt(mean(x * x) + 1e-6)", x=PLACE[16], dtype="bfloat16", gradients=False),
    named("nn.avg_pool.bfloat16", "nn.avg_pool(x[..., None], x.shape)", "mean(x.ravel())",
          x=UNIT[16, 16], dtype="bfloat16", gradients=False),
    named("nn.RNN.carry",
          "layer(nn.RNN(nn.SimpleCell(1, kernel_init=ones, recurrent_kernel_init=ones)),"
          " x[None, :, None], seq_lengths=n[None], return_carry=True)[0]",
          "reduce(lambda h, each: tanh(h + each), x[:n], 0 * one)",
          x=PLACE[3], n=whole(0, 3), gradients=False, by_formula=True),
    named("nnx.metrics.Welford", "welford(nnx.metrics.Welford(), x)", "sqrt(var(x.ravel()))",
          x=PLACE[2, 2], gradients=False, by_formula=True),
]

RLAX = [
    named("rlax.signed_logp1", "rlax.signed_logp1(x)", "sign(x) * log1p(abs(x))", x=within(1e4)),
    named("rlax.signed_hyperbolic", "rlax.signed_hyperbolic(x)",
          "sign(x) * (sqrt(abs(x) + 1) - 1) + 1e-3 * x", x=within(1e4)),
    named("rlax.signed_parabolic", "rlax.signed_parabolic(x, e)",
          "sign(x) * (((sqrt(1 + 4 * e * (e + 1 + abs(x))) - 1) / (2 * e))**2 - 1)",
          x=PLACE, e=Range(1e-5, 0.1, (1e-3, 1e-2)), gradients=False),
    named("rlax.transform_to_2hot", "rlax.transform_to_2hot(u * r, 0.0, r, 601)[:3]",
          "[max(0, 1 - abs(600 * u - n)) for n in range(3)]",
          u=UNIT, r=above(0.1, 1e3), gradients=False, by_formula=True),
    named("rlax.log_loss", "rlax.log_loss(p, k.astype(float))", "-log(p if k else 1 - p)",
          p=UNIT, k=BIT),
    named("rlax.huber_loss", "rlax.huber_loss(x, d)",
          "x * x / 2 if abs(x) <= d else d * (abs(x) - d / 2)", x=PLACE, d=SCALE),
    named("rlax.categorical_l2_project",
          "rlax.categorical_l2_project(z, jnp.stack([p, 1 - p]), jnp.linspace(-1, 1, 3))",
          "[sum(w * max(0, 1 - abs(min(max(y, -1), 1) - n))"
          " for w, y in zip([p, 1 - p], z)) for n in (-1, 0, 1)]",
          z=PLACE[2], p=UNIT, gradients=False, by_formula=True),
]
# fmt: on
