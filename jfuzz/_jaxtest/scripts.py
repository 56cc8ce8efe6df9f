"""Writes a fault as a script that needs only JAX, and fails for as long as the fault is there."""

from __future__ import annotations

import pathlib
from collections.abc import Sequence

import jax
import numpy as np

from jfuzz._jaxtest.checks import COMPARES
from jfuzz._jaxtest.programs import LANES, Case, Mismatch, is_float
from jfuzz._jaxtest.worker import Fault

_HEAD = """\
# {summary}
# Found by `jfuzz compiler` with JAX {version}.
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

jax.config.update("jax_enable_x64", True)
"""
_OP_BY_OP = "with jax.disable_jit():\n    {name} = program(*x)\n"
_RUNS = {
    "op_by_op": "for x in examples:\n    with jax.disable_jit():\n        print(program(*x))\n",
    "numpy": _OP_BY_OP.format(name="got"),
    "jit": "got = jax.jit(program)(*x)\n" + _OP_BY_OP.format(name="want"),
    "backend": """\
got = jax.jit(program)(*x)
want = jax.jit(program)(*jax.device_put(x, jax.devices("cpu")[0]))
""",
    "vmap": """\
axes = {axes}
batch = [xs[0] if axis is None else jnp.stack(xs, axis) for xs, axis in zip(zip(*examples), axes)]
got = [y[{lane}] for y in jax.jit(jax.vmap(program, axes))(*batch)]
want = jax.jit(program)(*examples[{lane}])
""",
}
_BOTH_MODES = """\
t = {tangents}
ct = {cotangents}


@jax.jit
def both_modes(x, t, ct):
    def f({floats}):
        return [y for y in program({arguments}) if jnp.issubdtype(y.dtype, jnp.floating)]

    floats = [{chosen}]
    return jax.jvp(f, floats, t)[1], jax.vjp(f, *floats)[1](ct)


def dot(left, right):
    return sum(np.vdot(np.asarray(a, float), np.asarray(b, float)) for a, b in zip(left, right))


forward, reverse = both_modes(x, t, ct)
"""
_RUNS["derivative"] = _BOTH_MODES + "got, want = dot(reverse, t), dot(ct, forward)\n"
_RUNS["slope"] = _BOTH_MODES + "got = dot(ct, forward)\n"


def summary(fault: Fault) -> str:
    where = f"on the {fault.backend.upper()}"
    if mismatch := fault.mismatch:
        first, second = COMPARES[fault.check]
        return f"{first} gives {mismatch.got!r} and {second} {mismatch.want!r}, {where}"
    return f"{fault.kind} in the {fault.check} stage, {where}: {fault.message}"


def script(fault: Fault, preload: Sequence[str], timeout: float) -> str:
    case, mismatch = fault.case, fault.mismatch
    source = case.program.source()
    head = _HEAD.format(summary=summary(fault), version=jax.__version__)
    if fault.backend == "cpu":
        head += 'jax.config.update("jax_platforms", "cpu")\n'
    else:
        head += 'jax.config.update("jax_default_matmul_precision", "highest")\n'
    head += "".join(map(_import, preload))
    if fault.kind == "hang":
        head += (
            f"import faulthandler\n\nfaulthandler.dump_traceback_later({timeout:g}, exit=True)\n"
        )
    head += "M, N = {}, {}\n".format(*case.sizes)

    if fault.check in ("vmap", "op_by_op"):
        data = "examples = [\n" + "".join(f"    {_example(case, n)},\n" for n in range(LANES)) + "]"
    else:
        data = f"x = {_example(case, mismatch.lane if mismatch else 0)}"
    run = _RUNS[fault.check].format(**_fields(case, mismatch))
    return f"{head}\n\n{source}\n\n\n{data}\n{run}{_verdict(fault)}"


def _import(module: str) -> str:
    if module.endswith(".py"):
        return f"import runpy\n\nrunpy.run_path({str(pathlib.Path(module).resolve())!r})\n"
    return f"import {module}\n"


def _fields(case: Case, mismatch: Mismatch | None) -> dict[str, object]:
    inputs = [*enumerate(case.program.inputs)]
    floats = [(n, v) for n, v in inputs if is_float(v.dtype)]
    ones = [
        [np.ones(case.shape(v), v.dtype) for v in side if is_float(v.dtype)]
        for side in (case.program.inputs, case.program.outputs)
    ]
    return {
        "axes": case.in_axes(),
        "lane": mismatch.lane if mismatch else 0,
        "floats": ", ".join(v.name for _, v in floats),
        "arguments": ", ".join(v.name if (n, v) in floats else f"x[{n}]" for n, v in inputs),
        "chosen": ", ".join(f"x[{n}]" for n, _ in floats),
        "tangents": _arrays(mismatch.tangents if mismatch else ones[0]),
        "cotangents": _arrays(mismatch.cotangents if mismatch else ones[1]),
    }


def _verdict(fault: Fault) -> str:
    if (mismatch := fault.mismatch) is None:
        return "" if fault.check == "op_by_op" else "print(got)\n"
    element = f"np.asarray({{}}[{mismatch.output}])[{mismatch.index}].item()".format
    choice = {
        "derivative": "",
        "slope": f"want = {_number(mismatch.want)}  # From finite differences in float64.\n",
        "numpy": f"got = {element('got')}\nwant = {_number(mismatch.want)}  # From NumPy.\n",
    }.get(fault.check, f"got = {element('got')}\nwant = {element('want')}\n")
    test = f"got == want or abs(got - want) <= {mismatch.tolerance:.3g}"
    return f"{choice}assert {test if mismatch.tolerance else 'got == want'}, (got, want)\n"


def _example(case: Case, lane: int) -> str:
    return _arrays(case.example(lane))


def _arrays(arrays: Sequence[np.ndarray]) -> str:
    return "[" + ", ".join(map(_array, arrays)) + "]"


def _array(x: np.ndarray) -> str:
    flat, dtype = x.ravel(), x.dtype.name
    if x.size > 4 and np.count_nonzero(flat) == 1 and not np.signbit(flat.astype(float)).any():
        index = tuple(int(n) for n in np.argwhere(x)[0])
        return f"jnp.zeros({x.shape}, {dtype!r}).at[{index}].set({_number(x[index])})"
    period = next(
        n for n in range(1, x.size + 1) if np.resize(flat[:n], x.size).tobytes() == flat.tobytes()
    )
    numbers = "[" + ", ".join(map(_number, flat[:period])) + "]"
    text = numbers if x.shape == (period,) else f"np.resize({numbers}, {x.shape})"
    return f"jnp.array({text if x.ndim else numbers[1:-1]}, {dtype!r})"


def _number(number: object) -> str:
    """The shortest text that reads back as the same number."""
    x = np.asarray(number)
    if not is_float(x.dtype):
        return repr(x.item())
    if not np.isfinite(x):
        return f"float('{float(x)}')"
    shortened = (float(f"{float(x):.{digits}g}") for digits in range(1, 18))
    return repr(next(short for short in shortened if x.dtype.type(short) == x))
