"""Writes a fix into the source, and holds it against the original in mpmath. It uses no jfuzz."""

import ast
import functools
import operator
import re

import jax
import jax.numpy as jnp
import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 420
MOST_ELEMENTS = 32  # Wider arrays, which are the hidden layers of networks, are in float64.
RTOL = 1e-3
ELEMENTWISE = {
    **{n: getattr(operator, n) for n in "add sub mul neg abs pow eq ne lt le gt ge".split()},
    **{n: getattr(mp, n) for n in "exp expm1 log log1p sqrt erf erfc digamma sign".split()},
    **{n: getattr(mp, n) for n in "sin cos sinh cosh tanh acos atanh".split()},
    **{"add_any": operator.add, "div": operator.truediv, "max": max, "min": min},
    "square": lambda a: a * a,
    "one_minus_square": lambda a: 1 - a * a,
    "rsqrt": lambda a: 1 / mp.sqrt(a),
    "logistic": lambda a: 1 / (1 + mp.exp(-a)),
    "lgamma": lambda a: mp.log(abs(mp.gamma(a))),
}
REDUCTIONS = {"reduce_sum": np.sum, "reduce_prod": np.prod, "reduce_max": np.max}
MOVES = """broadcast_in_dim reshape squeeze slice dynamic_slice gather concatenate pad select_n
    transpose split stack unstack copy stop_gradient dynamic_update_slice""".split()
EDIT = re.compile(r"On line (\d+).*, replace\n    (.*)\nwith\n    (.*)")


def with_fix(text, remedy):
    """The source, edited as a reader of the report would edit it."""
    lines = text.split("\n")
    for number, old, new in EDIT.findall(remedy):
        assert old in lines[int(number) - 1], f"{old} is not on line {number}"
        lines[int(number) - 1] = lines[int(number) - 1].replace(old, new)
    ast.parse(text := "\n".join(lines))
    return text


def is_float(a):
    return jnp.issubdtype(a.dtype, jnp.floating)


def exact(a):
    return a if a.dtype == object else np.asarray(np.frompyfunc(mp.mpf, 1, 1)(a), object)


def real(function, skips_zeros, *numbers):
    if skips_zeros and 0 in numbers[: 1 + (function is operator.mul)]:
        return mp.zero
    try:
        result = function(*numbers)
    except (ZeroDivisionError, ValueError):
        return mp.nan
    return mp.nan if isinstance(result, mp.mpc) else result


def held(a):
    if getattr(a, "dtype", None) is np.dtype(object) or jnp.issubdtype(
        jnp.result_type(a), jax.dtypes.prng_key
    ):
        return a
    return np.asarray(a, np.float64 if is_float(np.asarray(a)) else None)


def evaluate(closed, args, is_near=False):
    """`is_near` a singular point, a cotangent of 0 belongs to a branch that isn't taken."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, args)) | dict(
        zip(jaxpr.constvars, getattr(closed, "consts", ()))
    )
    read = lambda var: held(var.val if hasattr(var, "val") else values[var])
    for eqn in filter(lambda eqn: eqn.outvars, jaxpr.eqns):
        values.update(zip(eqn.outvars, apply(eqn, [*map(read, eqn.invars)], is_near)))
    return [*map(read, jaxpr.outvars)]


def apply(eqn, args, is_near):
    name, params, out = eqn.primitive.name, eqn.params, eqn.outvars[0].aval
    if name == "scan":
        return scan(eqn, args, is_near)
    if name == "cond":
        return evaluate(params["branches"][int(args[0])], args[1:], is_near)
    if name == "while":
        first, second = params["cond_nconsts"], params["body_nconsts"]
        carry = args[first + second :]
        while evaluate(params["cond_jaxpr"], args[:first] + carry)[0]:
            carry = evaluate(params["body_jaxpr"], args[first:][:second] + carry)
        return carry
    if name in ("jit", "custom_jvp_call", "closed_call"):
        results = evaluate(params.get("jaxpr") or params["call_jaxpr"], args, is_near)
        if params.get("name") == "ndtr" and "transpose" not in str(eqn.source_info.name_stack):
            # Newer versions of JAX have a formula that holds only within the range of float32.
            results[0] = np.asarray(np.frompyfunc(mp.ncdf, 1, 1)(exact(args[0])), object)
        return results
    floats = [is_float(var.aval) for var in eqn.invars]
    if name == "convert_element_type" and floats[0] and is_float(out):
        return args if out.dtype.itemsize > 1 else [np.float64(args[0]).astype(out.dtype)]
    if name in MOVES and any(a.dtype == object for a in args):
        pool = np.concatenate([[mp.nan], *(exact(a).ravel() for a, f in zip(args, floats) if f)])
        ends = 1 + np.cumsum([a.size * f for a, f in zip(args, floats)])
        places = [
            np.arange(end - a.size, end, 1.0).reshape(a.shape) if f else a
            for a, f, end in zip(args, floats, ends)
        ]
        return [np.asarray(pool[np.int64(np.nan_to_num(a))], object) for a in bind(eqn, places)]
    if args and all(floats) and max(a.size for a in args) <= MOST_ELEMENTS:
        if name in REDUCTIONS:
            return [np.asarray(REDUCTIONS[name](exact(args[0]), params["axes"]), object)]
        if name == "integer_pow":
            name, args = "pow", [*args, np.float64(params["y"])]
        if name in ELEMENTWISE:
            skips = (
                is_near
                and name in ("mul", "div")
                and "transpose" in str(eqn.source_info.name_stack)
            )
            each = np.frompyfunc(functools.partial(real, ELEMENTWISE[name], skips), len(args), 1)
            return [np.asarray(each(*map(exact, args)), object if is_float(out) else bool)]
    args = [a.astype(np.float64) if a.dtype == object else a for a in args]
    results = bind(eqn, args)
    if is_near and name == "mul" and is_float(out):
        return [np.where((args[0] == 0) | (args[1] == 0), 0, results[0])]
    return results


def bind(eqn, args):
    params = {
        key: np.dtype(np.float64)
        if key in ("new_dtype", "dtype", "preferred_element_type") and is_float(eqn.outvars[0].aval)
        else value
        for key, value in eqn.params.items()
    }
    if eqn.primitive.name == "bitcast_convert_type":
        params, args = eqn.params, [args[0].astype(eqn.invars[0].aval.dtype)]
    args = [
        a if is_float(v.aval) else jnp.asarray(a, v.aval.dtype) for a, v in zip(args, eqn.invars)
    ]
    if eqn.primitive.name == "scatter-add":
        return [jax.lax.scatter_add(*args, params["dimension_numbers"], mode=params["mode"])]
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


def scan(eqn, args, is_near):
    body, steps = eqn.params["jaxpr"], [*range(eqn.params["length"])]
    inner = getattr(body, "jaxpr", body)
    whole = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.invars, inner.invars))
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, inner.outvars))
    carry, rows = args[whole - carried : whole], {}
    for n in steps[:: -1 if eqn.params["reverse"] else 1]:
        given = [*args[: whole - carried], *carry, *(a[n, ...] for a in args[whole:])]
        out = evaluate(body, given, is_near)
        carry, rows[n] = out[:carried], out[carried:]
    return [*carry, *(np.stack(column) for column in zip(*(rows[n] for n in steps)))]


def with_gradient(fn, x):
    """A function that gives the outputs of `fn`, and then the gradients of a weighted sum."""

    def total(x):
        leaves = [jnp.float32(a) for a in jax.tree.leaves(fn(x))]
        return sum((a.ravel() * np.linspace(1, 2, a.size, dtype="f")).sum() for a in leaves), leaves

    def both(x):
        slopes, values = jax.grad(total, has_aux=True, allow_int=True)(x)
        return values, [a for a in jax.tree.leaves(slopes) if is_float(a)]

    has_none = "while[" in str(jax.make_jaxpr(fn)(x))
    return (lambda x: (total(x)[1], [])) if has_none else both


class Judge:
    def __init__(self, fn, seeds):
        x = jax.tree.map(lambda a: a[0], seeds)
        self.fn, self.x, self.rng = with_gradient(fn, x), x, np.random.default_rng(0)
        self.jaxpr, shapes = jax.make_jaxpr(self.fn, return_shape=True)(x)
        self.n_values = len(shapes[0])
        usual = (
            np.abs(a[np.isfinite(a)]) for a in jax.tree.leaves(jax.jit(jax.vmap(self.fn))(seeds))
        )
        self.usual = [min(a.mean(), 1) if a.size else 0 for a in usual]

    def _exact(self, x, shift=0.0, share=0.0):
        def moved(a):
            if not is_float(a) or not (shift or share):
                return a
            a = np.float64(a) * (1 + share * self.rng.uniform(-1, 1, a.shape))
            return np.asarray(exact(np.asarray(a)) + shift * self.rng.uniform(1, 2, a.shape))

        with jax.enable_x64(True), np.errstate(all="ignore"):
            args = [moved(np.asarray(a)) for a in jax.tree.leaves(x)]
            return [a.astype(np.float64) for a in evaluate(self.jaxpr, args, bool(shift))]

    def truth(self, x):
        """At a singular point, the limit. NaN if there is none, or float32 can't hold it."""
        found = self._exact(x)
        if not all(np.isfinite(a).all() for a in found):
            near = zip(found, *(self._exact(x, shift) for shift in (1e-70, 1e-50, -1e-60)))
            same = functools.partial(np.isclose, rtol=1e-6, atol=1e-12)
            found = [
                np.where(
                    np.isfinite(a), a, np.where(same(b, c) & (same(b, d) | (d != d)), b, np.nan)
                )
                for a, b, c, d in near
            ]
        found = [np.where(np.abs(a) < 3e38, a, np.nan) for a in found]
        has_value = all(np.isfinite(a).all() for a in found[: self.n_values])
        return [a if has_value or n < self.n_values else a * np.nan for n, a in enumerate(found)]

    def is_finite(self, x, with_slopes):
        return all(
            np.isfinite(a).all() for a in self.truth(x)[: None if with_slopes else self.n_values]
        )

    def wrong_inputs(self, fixed, inputs):
        """Those at which `fixed` is off by more than the input's own last bits explain."""
        run, wrong = jax.jit(with_gradient(fixed, self.x)), []
        for x in inputs:
            outputs, truth = jax.tree.leaves(run(x)), self.truth(x)
            if self._is_off(outputs, truth, [0] * len(truth)):
                near = [self._exact(x, share=3e-7) for _ in range(3)]
                spreads = [
                    np.nan_to_num(np.abs(np.stack(b) - a)).max(0) for a, *b in zip(truth, *near)
                ]
                wrong += [x] * self._is_off(outputs, truth, spreads)
        return wrong

    def _is_off(self, outputs, truth, spreads):
        for n, (a, b, spread) in enumerate(zip(outputs, truth, spreads)):
            size = np.nan_to_num(np.abs(b))
            size = size if n < self.n_values else size.max()
            is_near = np.abs(np.float64(a) - b) <= RTOL * (size + self.usual[n]) + 10 * spread
            if not (is_near | np.isnan(b)).all():
                return True
        return False
