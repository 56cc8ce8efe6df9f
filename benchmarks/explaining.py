"""`explain` beside `jax_debug_nans`, on the train step of an NNX transformer with a planted fault.

Each measurement has a new process. Memory is its peak, less what it held before the model was made.
"""

import json
import resource
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jfuzz
from benchmarks import common

BAD_ROW, VOCABULARY = 5, 1000


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.before, self.between = (nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, h, mask):
        h = h + self.attention(self.before(h), mask=mask)
        return h + self.down(nnx.gelu(self.up(self.between(h))))


class Transformer(nnx.Module):
    def __init__(self, layers, width, fault, rngs):
        self.embed, self.fault = nnx.Embed(VOCABULARY, width, rngs=rngs), fault
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.head = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, tokens):
        real, h = tokens != 0, self.embed(tokens)
        for block in self.blocks:
            h = block(h, nnx.make_attention_mask(real, real))
        total, count = (h * real[..., None]).sum(1), real.sum(1, keepdims=True)
        if self.fault == "value":
            return self.head(total / count)  # The fault: a row of padding has no mean.
        length = jnp.linalg.norm(total, axis=-1, keepdims=True)  # The fault: no slope at 0.
        return self.head(total / (length + 1e-6))


@nnx.jit
def train_step(model, optimizer, batch):
    def loss(model):
        logits = model(batch["tokens"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def case(fault, layers=6, width=256, rows=16, length=128):
    model = Transformer(layers, width, fault, nnx.Rngs(0))
    rng = np.random.default_rng(0)
    batch = {
        "tokens": rng.integers(1, VOCABULARY, (rows, length)),
        "labels": rng.integers(0, 10, rows),
    }
    batch["tokens"][BAD_ROW] = 0
    return model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param), batch


def _step(model, optimizer, batch):
    return f"loss {train_step(model, optimizer, batch):.3g}"


def _debug_nans(model, optimizer, batch):
    try:
        with jax.debug_nans(True):
            train_step(model, optimizer, batch)
    except FloatingPointError as error:
        return str(error).splitlines()[0][:60]
    return "silent"


def _explain(model, optimizer, batch):
    result = jfuzz.explain(train_step, batch, params=(model, optimizer))
    (finding,), _ = result.findings, str(result)
    is_right = "The fault" in finding.site.source
    return f"{'the right' if is_right else 'another'} line, from {finding.culprits[0]}"


METHODS = {"the step": _step, "jax_debug_nans": _debug_nans, "explain": _explain}


def measure(method, fault, quick):
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    jnp.ones(1).block_until_ready()
    before, given = peak(), case(fault, *((1, 8, 8, 4) if quick else ()))
    started, cpu = time.perf_counter(), time.process_time()
    said = METHODS[method](*given)
    return time.perf_counter() - started, time.process_time() - cpu, peak() - before, said


def main():
    parser = common.parser(__doc__.splitlines()[0])
    parser.add_argument("--only", nargs=2, metavar=("METHOD", "FAULT"), help="in this process")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure(*args.only, args.quick)))
        return
    common.print_machine()
    rows = []
    for fault in ("value", "gradient")[args.quick :]:
        for method in ["explain"] if args.quick else METHODS:
            command = [sys.executable, "-m", "benchmarks.explaining", "--only", method, fault]
            printed = subprocess.check_output(command + ["--quick"] * args.quick)
            wall, cpu, peak, said = json.loads(printed.splitlines()[-1])  # JAX prints too.
            rows.append((fault, method, f"{wall:.1f}", f"{cpu:.1f}", f"{peak:.0f}", said))
    common.print_table(["fault", "method", "seconds", "CPU seconds", "MB", "says"], rows)


if __name__ == "__main__":
    main()
