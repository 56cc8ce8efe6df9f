"""JAX's own TPU kernels, as installed, against plain references; and generated faults in them.

A mutant counts if, in Pallas's interpret mode, its values or gradients differ from the original's.
"""

import collections
import importlib
import itertools
import pathlib
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

import jfuzz
from benchmarks import common
from benchmarks.comparing import mutating
from benchmarks.comparing.pairs import domain_of, draw

WITHIN = 5  # Lines.
GROUPS, LENGTHS, PAGES = (
    np.int32([100, 156]),
    np.int32([19, 60]),
    np.int32([[3, 1, 0, 5], [2, 7, 4, 6]]),
)


def attention(q, k, v, mask, scale=1.0):
    scores = jnp.matmul(q, k.mT, preferred_element_type=np.float32) * scale
    return (jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)) @ v).astype(q.dtype)


def flash(module, q, k, v):
    return module.flash_attention(q, k, v, causal=True, sm_scale=0.125)


def splash(module, q, k, v):
    mask = masks.MultiHeadMask([masks.CausalMask((256, 256))])
    return module.make_splash_mha_single_device(mask)(q, k, v)


def gmm(module, rows, weights):
    """With the backward rule of `megablox.ops`, which would call the installed kernels."""

    def backward(saved, g):
        of_rows = module.gmm(g, saved[1], GROUPS, saved[0].dtype, transpose_rhs=True)
        return of_rows, module.tgmm(saved[0].T, g, GROUPS, saved[1].dtype)

    product = jax.custom_vjp(lambda a, b: module.gmm(a, b, GROUPS, a.dtype))
    product.defvjp(lambda a, b: (product(a, b), (a, b)), backward)
    return product(rows, weights)


def plain_gmm(rows, weights):
    return jnp.vstack([rows[: GROUPS[0]] @ weights[0], rows[GROUPS[0] :] @ weights[1]])


def paged(module, q, k, v):
    return module.paged_attention(q, k, v, LENGTHS, PAGES, pages_per_compute_block=2)


def plain_paged(q, k, v):
    k, v = (a[0, PAGES].reshape(2, 64, 128) for a in (k, v))
    return attention(q, k, v, np.arange(64) < LENGTHS[:, None, None])


class Kernel(NamedTuple):
    module: str
    functions: str  # Those that are mutated.
    call: Callable
    reference: Callable
    shapes: list
    has_gradient: bool = True

    @property
    def installed(self):
        return importlib.import_module(f"jax.experimental.pallas.ops.tpu.{self.module}")

    @property
    def inputs(self):
        return [(shape, -1.0, 1.0) for shape in self.shapes]


CAUSAL = np.tri(256, dtype=bool)
KERNELS = {
    "flash": Kernel(
        "flash_attention",
        "_flash_attention_kernel_single_batch _flash_attention_dkv_kernel "
        "_flash_attention_dq_kernel",
        flash,
        lambda q, k, v: attention(q, k, v, CAUSAL, 0.125),
        [(1, 1, 256, 128)] * 3,
    ),
    "splash": Kernel(
        "splash_attention.splash_attention_kernel",
        "flash_attention_kernel _flash_attention_dq_kernel _flash_attention_dkv_kernel "
        "_apply_mask_and_soft_cap",
        splash,
        lambda q, k, v: attention(q, k, v, CAUSAL),
        [(1, 256, 128)] * 3,
    ),
    "gmm": Kernel(
        "megablox.gmm", "gmm tgmm _get_store_mask", gmm, plain_gmm, [(256, 256), (2, 256, 128)]
    ),
    "paged": Kernel(
        "paged_attention.paged_attention_kernel",
        "paged_flash_attention_kernel",
        paged,
        plain_paged,
        [(2, 8, 128), (1, 8, 16, 128), (1, 8, 16, 128)],
        has_gradient=False,
    ),
}


def compared(kernel, module, dtype):
    def fn(*x):
        return kernel.call(module, *x)

    options = {"domain": domain_of(kernel.inputs, dtype), "gradient": kernel.has_gradient}
    started = time.perf_counter()
    result = jfuzz.compare(fn, kernel.reference, max_executions=64, **options)
    return result, time.perf_counter() - started


def interpreted(kernel, module):
    """Its values and gradients, traced for interpret mode, and the input to run that on."""

    def everything(*x):
        if not kernel.has_gradient:
            return kernel.call(module, *x)
        y, backward = jax.vjp(lambda *x: kernel.call(module, *x), *x)
        return y, backward(jnp.cos(jnp.arange(y.size)).reshape(y.shape))

    x = draw(kernel.inputs, np.random.default_rng(0), "float32")
    with pltpu.force_tpu_interpret_mode(True):
        return jax.jit(everything).trace(*x), x


def faults(name, seed, folder):
    kernel = KERNELS[name]
    source = pathlib.Path(kernel.installed.__file__).read_text(encoding="utf-8")
    mutants = [*mutating.mutants(source, kernel.functions.split())]
    random.Random(seed).shuffle(mutants)
    original, x = interpreted(kernel, kernel.installed)
    usual, text = jax.tree.leaves(original.lower().compile()(*x)), str(original.jaxpr)
    for number, mutant in enumerate(mutants):
        path = folder / f"{name}_{number}.py"
        try:
            module = mutating.imported(mutant.applied_to(source), path)
            traced, _ = interpreted(kernel, module)
            if str(traced.jaxpr) == text:
                continue
            now = jax.tree.leaves(traced.lower().compile()(*x))
        except Exception:  # The mutant doesn't run.
            continue
        if [a.shape for a in now] == [a.shape for a in usual]:
            if not all(np.allclose(a, b, 1e-4, 1e-4) for a, b in zip(now, usual)):
                yield name, mutant, path, module


def mutants(names, count, seed, shows):
    counts, seconds = collections.Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        rounds = itertools.zip_longest(
            *(faults(name, seed, pathlib.Path(folder)) for name in names)
        )
        chosen = itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), count)
        for name, mutant, path, module in chosen:
            result, taken = compared(KERNELS[name], module, "float32")
            site = result.findings[0].site if result.findings else None
            outcome = mutating.placement(site, path, mutant.line, WITHIN)
            counts[outcome := outcome if result.findings else "missed"] += 1
            seconds.append(taken)
            print(
                f"{name}, {mutant.text} on line {mutant.line}: {outcome}, {taken:.0f} s", flush=True
            )
            if shows and outcome != "placed":
                print(result)
            jax.clear_caches()
    outcomes = "missed", "placed", "stretch", "no line", "wrong line"
    row = len(seconds), *map(counts.__getitem__, outcomes), f"{statistics.median(seconds):.0f}"
    common.print_table(["mutants", *outcomes, "median seconds"], [row])


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--part", choices=["correct", "mutants"])
    parser.add_argument("--only", nargs="+", default=list(KERNELS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--count", type=int, default=100, help="of mutants")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="the reports that weren't placed")
    options = parser.parse_args()
    common.print_machine()
    warnings.simplefilter("ignore", jfuzz.HealthWarning)
    if options.quick:
        vars(options).update(only=["paged"], dtypes=["float32"], part="correct")
    if options.part != "mutants":
        rows = []
        for name, dtype in itertools.product(options.only, options.dtypes):
            result, seconds = compared(KERNELS[name], KERNELS[name].installed, dtype)
            rows.append([name, dtype, result.status, f"{seconds:.0f}"])
            print(*rows[-1], file=sys.stderr)
            if result.status != "passed":
                print(result, flush=True)
        common.print_table(["kernel", "dtype", "status", "seconds"], rows)
    if options.part != "correct":
        mutants(options.only, options.count, options.seed, options.show)


if __name__ == "__main__":
    main()
