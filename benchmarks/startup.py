"""What a user waits for: the import, the demo, and a transformer's first step."""

import compileall
import subprocess
import sys
import time

import flax.linen as nn
import jax
import numpy as np

import jfuzz
from benchmarks import common

_IMPORT = "import time, jax; t = time.perf_counter(); import jfuzz; print(time.perf_counter() - t)"


class Transformer(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, tokens):
        h = nn.Embed(1000, 128)(tokens) + self.param("place", nn.initializers.normal(), (32, 128))
        for _ in range(self.depth):
            h += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(h))
            h += nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(h))))
        return nn.log_softmax(nn.Dense(1000)(nn.LayerNorm()(h[-1])))


def main():
    quick = common.parser(__doc__).parse_args().quick
    common.print_machine()
    compileall.compile_dir(jfuzz.__path__[0], quiet=1)  # As pip does when it installs.
    imports = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(3)]
    rows = [("import jfuzz, after jax", f"{np.median(imports):.2f}")]
    if not quick:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "jfuzz", "demo"], check=True, capture_output=True)
        rows.append(("jfuzz demo", f"{time.perf_counter() - started:.0f}"))
    model, tokens = (
        Transformer(1 if quick else 6),
        np.random.default_rng(0).integers(0, 1000, (8, 32)),
    )
    params = jax.jit(model.init)(jax.random.key(0), tokens[0])
    result = jfuzz.run(
        model.apply, tokens, params=params, domain=jfuzz.domains.box(0, 999), max_seconds=1
    )
    rows.append(
        (f"compiling for {model.depth} transformer layers", f"{result.compile_seconds:.0f}")
    )
    common.print_table(["wait", "seconds"], rows)


if __name__ == "__main__":
    main()
