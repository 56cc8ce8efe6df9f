"""The JAX ports of DistilGPT2 and ResNet-18 against their PyTorch originals, with planted slips;
and the time and memory that `explain`, `compare` and `worst_error` take on DistilGPT2.

Each job runs in a process of its own. The seconds are those of the call, with its compilation.
"""

import pathlib
import resource
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np

import jfuzz
from benchmarks import common
from benchmarks.comparing.mutating import imported
from benchmarks.pretrained import distilgpt2, resnet
from jfuzz import domains, references

WEIGHT, CAUSAL = 'params[f"{name}.weight"]', "np.tri(len(x), dtype=bool)"
# The port, the module that is to be wrong, source with a gap, and the right and wrong text for it.
SLIPS = {
    "epsilon": (distilgpt2, "h.3.ln_2", "+ {}", "1e-5", "1e-6"),
    "scale": (distilgpt2, "h.1.attn", "sqrt({})", "_WIDTH // _HEADS", "_WIDTH"),
    "activation": (distilgpt2, "h.2.mlp", "approximate={}", "True", "False"),
    "transposed": (distilgpt2, "h.4.attn.c_proj", "x @ {}", WEIGHT, f"{WEIGHT}.T"),
    "mask": (distilgpt2, "h.3.attn", "{}", CAUSAL, "np.tri(len(x), k=1, dtype=bool)"),
    "padding": (resnet, "layer3.0.conv1", "{}", "[(len(kernel) // 2,) * 2] * 2", '"SAME"'),
}
TOKENS = np.int32([[464, 5583, 1138, 319, 3431, 3329, 290, 4987, 326, 262, 649, 7696]])


def with_slip(slip, folder):
    port, module, context, right, wrong = SLIPS[slip]
    name = "conv" if port is resnet else "name"
    changed = context.format(f"({wrong} if {name} == {module!r} else {right})")
    source = pathlib.Path(port.__file__).read_text(encoding="utf-8")
    assert source.count(context.format(right)) == 1
    return imported(source.replace(context.format(right), changed), f"{folder}/port.py").apply


def original_of(port):
    import torch

    class LastLogits(torch.nn.Module):
        def __init__(self):
            import transformers

            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(port.NAME)

        def forward(self, tokens):
            hidden = self.model(tokens[None], use_cache=False).last_hidden_state
            return self.model.wte.weight @ hidden[0, -1]

    class FromPixels(torch.nn.Module):
        def __init__(self):
            import timm

            super().__init__()
            self.model = timm.create_model(f"hf-hub:{port.NAME}", pretrained=True)

        def forward(self, image):
            mean, std = (torch.tensor(self.model.pretrained_cfg[n]) for n in ("mean", "std"))
            return self.model(((image - mean) / std).permute(2, 0, 1)[None])[0]

    return references.from_torch((FromPixels if port is resnet else LastLogits)().eval())


def inputs_of(port):
    if port is resnet:
        return {"seeds": resnet.photos(1), "domain": domains.box(0, 1)}
    return {"seeds": TOKENS, "domain": domains.tokens(port.VOCAB_SIZE)}


def against_torch(job, folder):
    port = SLIPS[job][0] if job in SLIPS else {"distilgpt2": distilgpt2, "resnet": resnet}[job]
    fn, reference = with_slip(job, folder) if job in SLIPS else port.apply, original_of(port)
    options = {"params": port.load(), "max_executions": 64, **inputs_of(port)}
    return lambda: jfuzz.compare(fn, reference, **options)


def alone(job):
    call, _, budget = job.partition(":")
    params, fn = distilgpt2.random_params(), distilgpt2.apply
    options = {"params": params, "max_executions": int(budget or 0) or None}
    options |= inputs_of(distilgpt2)
    other = lambda params, tokens: fn(params, tokens) * 3 / 3
    return {
        "explain": lambda: jfuzz.explain(fn, TOKENS[0], params=params),
        "compare": lambda: jfuzz.compare(fn, other, **options),
        "worst_error": lambda: jfuzz.worst_error(fn, **options),
    }[call]


def run_job(job):
    warnings.simplefilter("ignore", jfuzz.HealthWarning)
    with tempfile.TemporaryDirectory() as folder:
        work = alone(job) if job in ALONE else against_torch(job, folder)
        started, result = time.perf_counter(), work()
        seconds, site = time.perf_counter() - started, result.findings and result.findings[0].site
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(result, file=sys.stderr)
    place = site.module_path.split("/")[-1] if site else ""
    planted = SLIPS[job][1] if job in SLIPS else ""
    print(f"| {job} | {result.status} | {planted} | {place} | {seconds:.0f} | {peak:.1f} |")


ALONE = "explain", "compare:64", "worst_error:64", "compare", "worst_error"


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", default=["distilgpt2", "resnet", *SLIPS, *ALONE])
    parser.add_argument("--here", help="one job, in this process")
    options = parser.parse_args()
    if options.here:
        return run_job(options.here)
    common.print_machine()
    print("| job | status | planted in | named | seconds | peak GB |\n" + "| --- " * 6 + "|")
    if options.quick:  # The slips still fit the ports.
        with tempfile.TemporaryDirectory() as folder:
            for slip in SLIPS:
                print(f"| {slip} | {with_slip(slip, folder).__name__} compiles as Python |")
        return None
    for job in options.only:
        sys.stdout.flush()
        subprocess.run([sys.executable, "-m", __spec__.name, "--here", job], check=True)


if __name__ == "__main__":
    main()
