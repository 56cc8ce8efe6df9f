"""Programs for the provers: those of `jfuzz compiler`, with many more constants and casts."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.soundness import traps
from jfuzz._jaxtest.generate import generate
from jfuzz._jaxtest.operations import OPERATIONS, WITHOUT_REVERSE_MODE, Operation
from jfuzz._jaxtest.programs import SMALL

# @ is a constant. These are the shapes that a compiler likes to regroup.
_UNARY = """{0} * @; {0} / @; @ / {0}; {0} + @; @ - {0}; {0} * 1.0; {0} + 0.0; {0} * @ * @
{0} / @ / @; (@ - {0}) * 1.0 + @; {0} * @ + {0} * @; {0} ** 2.0; {0} * {0}; ({0} * @) ** 2
{0} ** -1.0; jnp.sum({0}[None], 0); jnp.where({0} * {0} >= @, {0} * {0}, @) - @
jnp.maximum({0}, @); jnp.log({0} + @); {0} / jnp.sqrt({0} * {0} + @)"""
_BINARY = """({0} / @) * ({1} / @); ({0} * @) * ({1} * @); @ * {0} + @ * {1}; {0} / {1} / @
{0} / ({1} / @); ({0} / @) / ({1} / @); ({0} + @) + ({1} + @); {0} * {1} - @; {0} / @ - {1} / @
jnp.exp({0}) * jnp.exp(-{1}); {0} / jnp.exp({1}); {0} / jnp.abs({1}) ** @; {0} * {1} * {1}"""
_FUNCTIONS = """jnp.arcsin jnp.arccos jnp.arctanh jnp.arccosh jnp.cosh jnp.exp2 jnp.log2 lax.erfc
lax.erf_inv lax.rsqrt jax.nn.log_sigmoid jax.nn.silu jax.nn.elu"""
_CASTS = [
    ("T:* -> T:*", "{0}.astype('float16').astype('$T')"),
    ("T:* -> T:*", "{0}.astype('bfloat16').astype('$T')"),
    ("T:* -> T:*", "({0}.astype('float32') * @).astype('$T')"),
    ("T:* -> T:*", "{0}.astype('float8_e4m3fn').astype('$T')"),
    ("T:ab T:bb -> T:ab", "jnp.dot({0}, {1} * @, precision='F16_F16_F16')"),
    ("T:ab T:bb -> T:ab", "jnp.dot({0}, {1}, preferred_element_type='float16').astype('$T')"),
    ("T:ab -> T:ab", "({0} * @) @@ np.full(($b, $b), @, '$T')"),
    ("T:ab -> T:ab", "jax.nn.softmax({0} ** 2.0 * @)"),
    ("T:ab -> T:ab", "jax.nn.standardize({0} * @, algorithm='stable')"),
]
_TRAP_EVERY = 4
_DTYPES = {"float16": 9, "bfloat16": 3, "float32": 8}
_WITHOUT_REAL_BOUNDS = """sort argsort top_k while_loop lgamma remainder cbrt tan sinh arcsin
arcsinh arctan2 prod power gather scatter scatter_add scatter_max dynamic_slice conv
dynamic_update_slice"""


@dataclasses.dataclass
class Sample:
    """`fn` takes a list of arrays like `seed`. Its float leaves move; for `scalar`, it has one."""

    fn: object
    seed: list
    dtype: np.dtype
    kind: str
    source: str
    trap: str = ""


def _constant(rng, dtype, mild):
    limits = jnp.finfo(dtype)
    if mild or rng.random() < 0.6:
        return rng.choice([0.5, 2.0, 3.0, 0.1, 1.0, 0.25, 1e-3, *([] if mild else [255.0, 1e-8])])
    reach = np.log10(float(limits.max)) * rng.choice([0.3, 0.6, 1])
    return float(f"{10 ** rng.uniform(-reach, reach):.3g}")


def _vocabulary(rng, dtype, arrays, over_reals, gradient):
    mild = over_reals and rng.random() < 0.5

    def filled(template):
        same = _constant(rng, dtype, mild) if rng.random() < 0.5 else None
        first, *rest = template.replace("@@", "\0").split("@")
        numbers = (same or _constant(rng, dtype, mild) for _ in rest)
        return (first + "".join(f"{c}{text}" for c, text in zip(numbers, rest))).replace("\0", "@")

    def split(text):
        return [part.strip() for part in text.replace("\n", ";").split(";")]

    own = [("T:* -> T:*", "arithmetic", t) for t in split(_UNARY)]
    own += [("T:* T:* -> T:*", "arithmetic", t) for t in split(_BINARY)]
    own += [("T:* -> T:*", "math", f"{f}({{0}})") for f in _FUNCTIONS.split() if not over_reals]
    own += [(s, "cast" if "*" in s else "product", t) for s, t in _CASTS]
    found = [Operation("", family, filled(t), s, (dtype,)) for s, family, t in own]
    banned = {*(_WITHOUT_REAL_BOUNDS.split() * over_reals), *([*WITHOUT_REVERSE_MODE] * gradient)}
    usual = [
        dataclasses.replace(o, dtypes=(dtype,))
        for o in OPERATIONS
        if dtype in o.dtypes and o.name not in banned and not {*"UFP"} & {*o.signature}
    ]
    if not arrays:
        elementwise = {"T:*", "T:~", "->"}
        found, usual = (
            [o for o in each if {*o.signature.split()} <= elementwise] for each in (found, usual)
        )
    return [found[0], *rng.sample(found, 14), *rng.sample(usual, 40 if arrays else 8)]


def needs_x64(number):
    """Whether the program over the reals is the kind of trap that has constants of 64 bits."""
    return _trap(number, traps.OVER_REALS) == "constants"


def _trap(number, kinds):
    lap, place = divmod(number, _TRAP_EVERY)
    return [*kinds][lap % len(kinds)] if place == _TRAP_EVERY - 1 else ""


def sample(number, over_reals=False, gradient=False):
    rng = random.Random(f"{number} {over_reals}")
    (dtype,) = rng.choices([*_DTYPES], [*_DTYPES.values()])
    kinds = traps.OVER_REALS if over_reals else traps.IN_FLOATS
    if trap := _trap(number, kinds):
        source = traps.source(
            rng,
            kinds[trap],
            lambda: _constant(rng, dtype, trap != "regrouped" and rng.random() < 0.7),
        )
        exec(source, names := {"jax": jax, "jnp": jnp, "lax": lax, "np": np})
        return Sample(names["fn"], [np.ones(4, dtype)], np.dtype(dtype), "arrays", source, trap)
    kind = rng.choice(["scalar", "scalar", "scalars", "scalars", "arrays"][2 * over_reals :])
    case = generate(0, number, _vocabulary(rng, dtype, kind == "arrays", over_reals, gradient))
    # Short programs are proved on wider boxes, which reach more edges.
    statements = case.program.statements[: rng.randint(2, 7)]
    read = set().union(*(s.reads() for s in statements))
    inputs = tuple(v for v in case.program.inputs if v in read)
    outputs = tuple(s.result for s in statements if s.result not in read or s is statements[-1])
    block = dataclasses.replace(case.program, statements=statements, inputs=inputs, outputs=outputs)
    case = dataclasses.replace(case, program=block, sizes=SMALL)
    program = case.function()
    program.__globals__["np"] = np

    def fn(x):
        given = {"scalar": lambda: x * len(inputs), "scalars": lambda: [*x[0]]}.get(kind, lambda: x)
        return [y.astype(y.dtype if y.dtype == dtype else dtype) for y in program(*given())]

    shapes = {"scalar": [()], "scalars": [(len(inputs),)]}.get(kind)
    seed = [np.ones(shape, dtype) for shape in shapes or []]
    seed = seed or [np.ones(case.shape(v), v.dtype) for v in inputs]
    return Sample(fn, seed, np.dtype(dtype), kind, block.source())
