"""Programs built around what the provers know, with a step in between that may undo it.

Random programs seldom hold a whole softmax or norm, a long sum, or two constants that differ only
beyond 1e100. In a template, `@` is a constant and `<NAME>` is drawn from `_PARTS[NAME]`.
"""

import re

_PARTS = {
    "PRODUCT": ["x * @", "x * x", "x * x[::-1]", "x / @", "-(x * @)", "x * @ + @"],
    "NOTHING": [
        "y",
        "lax.reduce_precision(y, 11, 52)",
        "lax.reduce_precision(y, jnp.finfo(y.dtype).nexp, jnp.finfo(y.dtype).nmant)",
        "y.astype('float32').astype(y.dtype)",
        "y.view(f'uint{8 * y.itemsize}').view(y.dtype)",
        "jnp.clip(y, -np.inf, np.inf)",
        "jnp.abs(y)",
        "lax.optimization_barrier(y)",
        "y[:, None].max(1)",
        "jnp.sort(y[:, None])[:, 0]",
        "y.at[:].set(y)",
    ],
    "CAST": ["", *[".astype('float32')"] * 3, ".astype('<HALF>')"],
    "HALF": ["float16", "bfloat16"],
    "EPSILON": ["1e-3", "1e-6", "1e-12", "1e-30"],
    "SQUARES": [
        "jnp.square(x)<CAST>.sum()",
        "jnp.mean((x * x)<CAST>)",
        "(x<CAST> ** 2).sum()<CAST>",
    ],
    "COUNT": ["30", "300", "1024", "3000"],
    "SUM": [
        "jax.ops.segment_sum(y, np.zeros(len(y), int), 1)",
        "jnp.zeros(2, y.dtype).at[np.arange(len(y)) % 2].add(y)",
        "lax.reduce_sum(y, (0,))",
        "jnp.cumsum(y)[-1]",
        "y @@ np.full(len(y), @, y.dtype)",
        "lax.conv(y[None, :, None], np.ones((1, len(y), 1), y.dtype), (1,), 'VALID')",
        "lax.reduce_window(y, np.zeros((), y.dtype), lax.add, (24,), (999,), 'VALID')",
    ],
    "LARGE": ["1e101", "1e130", "1e200", "np.finfo(float).max", "np.inf"],
    "SMALL": ["0.0", "1e-40", "1e-39", "1e-7", "2e-38"],
    "CHAIN": [
        "(x[0] * @) * (x[1] * @)",
        "(x[0] / @) * (x[1] / @)",
        "x[0] * @ * @",
        "x[0] / x[1] / x[2]",
        "x[0] / (x[1] / (x[2] * @))",
        "(x[0] * @) ** 2",
        "(x[0] * 0.25 + x[1] * 0.25) * @",
        "(x[0] * @) ** -2",
    ],
}

# Per kind, the lines of a function of `x`. The last one is its result.
IN_FLOATS = {
    "fused": [
        ["y = <PRODUCT>", "y = <NOTHING>", last]
        for last in (
            "jnp.sqrt(y.max() - y)",
            "jax.nn.softmax(y)",
            "jnp.sqrt(jnp.maximum(y, y[::-1]) - y)",
            "jnp.where(y >= 1, jnp.sqrt(y - 1), 0)",
        )
    ],
    "narrow": [
        ["y = x<CAST> / jnp.sqrt(<SQUARES> + <EPSILON>)", "jnp.sqrt(5 - y)"],
        ["y = x<CAST> * lax.rsqrt(<SQUARES> + <EPSILON>)", "jnp.sqrt(5 + y)"],
        ["y = <PRODUCT>", "jnp.log(jnp.exp((y - y<CAST>.max())<CAST>)<CAST>.sum())"],
    ],
}
OVER_REALS = {
    "long sum": [["y = jnp.tile(x[:1], <COUNT>)", "<SUM>"], ["y = jnp.tile(x, <COUNT>)", "<SUM>"]],
    "constants": [
        ["a, b = <LARGE>, <LARGE>", "jnp.where(jnp.where(x > 0.5, -a, -b) < -b, -1, 1)"],
        ["a, b = 2**60 + 1, 2**60", "jnp.where(jnp.where(x > 0.5, a, b) > b, -1, 1)"],
        [
            "a, b = (np.array(c, x.dtype) for c in (<SMALL>, <SMALL>))",
            "jnp.where(x > 0.5, a, b) > b",
        ],
        ["y = x * 1e4 * np.array(<SMALL>, x.dtype)", "y.astype('float32') * 1e30"],
    ],
    "regrouped": [["<CHAIN>"]],
}


def source(rng, templates, constant):
    """Of a function `fn` from a list of one vector to a list of one array of that dtype."""
    *lines, result = rng.choice(templates)
    text = "\n    ".join(
        ["def fn(xs):", "x = xs[0]", *lines, f"return [({result}).astype(x.dtype)]"]
    )
    while found := re.search(r"<([A-Z]+)>", text):
        text = text[: found.start()] + rng.choice(_PARTS[found[1]]) + text[found.end() :]
    return re.sub("@@?", lambda sign: "@" if sign[0] == "@@" else repr(constant()), text)
