"""Which lines of DistilGPT2 must stay in float32, and whether those are enough."""

import resource
import time

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks.pretrained import distilgpt2
from jfuzz import domains, references

PROMPTS = (
    "The committee met on Tuesday morning and agreed that the new bridge would be built by",
    "When the rain finally stopped, she opened the door and walked out into the",
    "To install the package, open a terminal window and then type the following",
    "Water boils at one hundred degrees at sea level, but on a mountain it",
)

LENGTH = 12
TOKENS = domains.tokens(distilgpt2.VOCAB_SIZE, max_changes=3)


def prompts():
    encode = distilgpt2.tokenizer().encode
    return np.int32([encode(prompt).ids[:LENGTH] for prompt in PROMPTS])


def in_half_but_for(lines, closed, args, outer=None):
    """Runs a jaxpr in float16 with real casts, and the operations of some lines in float32."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, args)) | dict(
        zip(jaxpr.constvars, getattr(closed, "consts", ()))
    )
    read = lambda var: jnp.asarray(var.val if hasattr(var, "val") else values[var])
    for eqn in jaxpr.eqns:
        frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
        own = (frame.line_num for frame in frames if frame.file_name == distilgpt2.__file__)
        line, operands = outer or next(own, None), [*map(read, eqn.invars)]
        if inner := eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr"):
            values.update(zip(eqn.outvars, in_half_but_for(lines, inner, operands, line)))
            continue
        dtype = np.dtype(np.float32 if line in lines else np.float16)
        operands = [
            a.astype(dtype) if jnp.issubdtype(a.dtype, np.floating) else a for a in operands
        ]
        params = {k: dtype if v is np.dtype(np.float32) else v for k, v in eqn.params.items()}
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
        values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results]))
    return [*map(read, jaxpr.outvars)]


def main():
    params, seeds = distilgpt2.load(), prompts()
    half = references.in_dtype(distilgpt2.apply, "float16")
    started = time.perf_counter(), time.process_time()
    result = jfuzz.worst_error(half, seeds, params=params, domain=TOKENS, max_executions=64)
    print(result)
    wall, cpu = time.perf_counter() - started[0], time.process_time() - started[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"\n{wall:.0f} s, {cpu:.0f} s of CPU, {peak:.1f} GB")
    closed = jax.make_jaxpr(distilgpt2.apply)(params, seeds[0])
    wanted = [int(distilgpt2.apply(params, x).argmax()) for x in seeds]
    for lines in ([], [frame.line for frame in result.findings[0].site.needs_float32]):
        runs = (in_half_but_for(lines, closed, [*jax.tree.leaves(params), x]) for x in seeds)
        same = sum(int(logits.argmax()) == token for (logits,), token in zip(runs, wanted))
        print(f"With lines {lines} in float32, {same} of {len(seeds)} top tokens are float32's")
