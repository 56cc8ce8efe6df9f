"""ResNet-18 and DistilGPT2 from Hugging Face: what default searches find, their memory and rate."""

import resource
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import common, throughput
from benchmarks.pretrained import check, distilgpt2, resnet
from jfuzz import domains, objectives, references, strategies

PROMPTS = (
    "The committee met on Tuesday morning and agreed that the new bridge would be built by",
    "When the rain finally stopped, she opened the door and walked out into the",
    "To install the package, open a terminal window and then type the following",
    "Water boils at one hundred degrees at sea level, but on a mountain it",
)
LENGTH = 12
IMAGES = domains.image_transforms(within=domains.box(0, 1))
TOKENS = domains.tokens(distilgpt2.VOCAB_SIZE, max_changes=3)


def prompts():
    encode = distilgpt2.tokenizer().encode
    return np.int32([encode(prompt).ids[:LENGTH] for prompt in PROMPTS])


def in_float16(both, tokens):
    return distilgpt2.apply(both["float16"], tokens).astype(jnp.float32)


def in_float32(both, tokens):
    return distilgpt2.apply(both["float32"], tokens)


def search(fn, params, seeds, reference, executions, describe=None, **options):
    """Default settings but for the budget. Without a `reference`, the seed's label is expected."""
    result = jfuzz.run(fn, seeds, params=params, max_executions=executions, per_seed=1, **options)
    own, other = jax.jit(fn), jax.jit(reference or fn)
    for x, seed in zip(*result.failures):
        label, expected = own(params, x), other(params, x if reference else seeds[seed])
        assert label.argmax() != expected.argmax() or not np.isfinite(label).all()
        if describe:
            print(describe(x, int(label.argmax()), int(expected.argmax())))
    print(result, "\n")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    header = ["seeds", "fail as given", "made to fail", "executions", "s", "compiling, s"]
    counts = len(seeds), result.failed_at_start.sum(), result.failed_seeds.sum(), result.executions
    costs = f"{result.seconds:.0f}", f"{result.compile_seconds:.0f}", f"{peak / 1e9:.1f}"
    common.print_table([*header, "peak GB"], [(*counts, *costs)])


def ports(executions):
    errors = check.resnet_error(resnet.load()), check.distilgpt2_error(distilgpt2.load())
    rows = [(model.NAME, f"{error:.1e}") for model, error in zip((resnet, distilgpt2), errors)]
    common.print_table(["port", "largest gap to PyTorch's logits"], rows)


def transforms(executions):
    options = {"objective": objectives.label_changes(), "domain": IMAGES}
    search(resnet.apply, resnet.load(), resnet.photos(4), None, executions, **options)


def bfloat16(executions):
    narrow = references.in_dtype(resnet.apply, "bfloat16")
    options = {"objective": objectives.label_differs_from(narrow), "domain": IMAGES}
    search(resnet.apply, resnet.load(), resnet.photos(4), narrow, executions, **options)


def float16(executions):
    params, decode = distilgpt2.load(), distilgpt2.tokenizer().decode
    both = {"float32": params, "float16": jax.tree.map(jnp.float16, params)}
    wanted = [objectives.non_finite(), objectives.label_differs_from(in_float32)]

    def describe(tokens, half, full):
        text, ours, theirs = (decode(ids) for ids in (tokens.tolist(), [half], [full]))
        return f"{text!r} goes on with {ours!r} in float16, and {theirs!r} in float32"

    options = {"objective": wanted, "domain": TOKENS}
    search(in_float16, both, prompts(), in_float32, executions, describe, **options)


def compare_rates(title, fn, params, seeds, domain, sizes, makers, rounds, seconds):
    """With `non_finite()`, which never fails here: a finding would time the host."""
    methods = {
        f"{make.__name__}()": throughput.fuzzing(fn, params, seeds, make(), domain=domain)
        for make in makers
    }
    bare = {f"bare, batch {n}": throughput.bare(fn, params, seeds, n) for n in sizes}
    throughput.compare(title, bare, methods, rounds, seconds)


def rates(executions):
    makers = strategies.uniform, strategies.tensorfuzz
    model = resnet.apply, resnet.load(), resnet.photos(4)
    compare_rates("ResNet-18", *model, IMAGES, (4, 8, 16), makers, 3, 3.0)
    model = distilgpt2.apply, distilgpt2.load(), prompts()
    compare_rates("DistilGPT2", *model, TOKENS, (8, 32, 64), makers, 3, 3.0)


def smoke_test():
    seeds = np.random.default_rng(0).random((2, 32, 32, 3), np.float32)
    options = {"domain": IMAGES, "strategy": strategies.uniform()}
    options["objective"] = objectives.label_changes()
    search(resnet.apply, resnet.random_params(0), seeds, None, 16, **options)


def main():
    parts = {part.__name__: part for part in (ports, transforms, bfloat16, float16, rates)}
    parser = common.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--executions", type=int, default=400, help="the budget of each search")
    options = parser.parse_args()
    if options.quick or len(options.parts) == 1:
        common.print_machine()
        return smoke_test() if options.quick else parts[options.parts[0]](options.executions)
    for name in options.parts:  # A process each, so that each has its own peak of memory.
        print(f"## {name}\n", flush=True)
        arguments = "--parts", name, "--executions", str(options.executions)
        subprocess.run([sys.executable, "-m", __package__, *arguments], check=True)


if __name__ == "__main__":
    main()
