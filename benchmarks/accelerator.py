"""For a GPU or TPU: the rate beside bare `jit(vmap(fn))`, and the fault suite's times."""

import jax
import numpy as np

from benchmarks import common, search, throughput
from benchmarks.pretrained import resnet
from jfuzz import domains, strategies


def compare(title, fn, params, seeds, sizes, rounds, seconds, given=(), **options):
    def fuzzing(strategy, **more):
        return throughput.fuzzing(fn, params, seeds, strategy, **options, **more)

    def with_gradient(params, x):
        return jax.value_and_grad(lambda x: jax.tree.leaves(fn(params, x))[0].sum())(x)

    plain = {f"{s.name}()": fuzzing(s) for s in (strategies.seed_noise(), strategies.tensorfuzz())}
    for size in given:
        plain[f"tensorfuzz(), {size} lanes"] = fuzzing(strategies.tensorfuzz(), batch_size=size)
    groups = [(title, fn, plain)]
    if rounds > 1:
        groups += [("with a gradient", with_gradient, {"guided()": fuzzing(strategies.guided())})]
    for name, model, methods in groups:
        bare = {f"bare, batch {n}": throughput.bare(model, params, seeds, n) for n in sizes}
        throughput.compare(name, bare, methods, rounds, seconds)


def main():
    parser = common.parser(__doc__)
    parts = ["mlp", "resnet", "faults"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--jobs", default="1", help="processes for the fault suite")
    options = parser.parse_args()
    small = options.quick or jax.default_backend() == "cpu"
    timing = (1, 0.1) if options.quick else (3, 1.0)
    common.print_machine()
    if "mlp" in options.parts:
        fn, params, seeds, never = throughput.tensorfuzz_model(options.quick)
        sizes = [256, 1024] if small else [4096, 16_384, 65_536, 262_144, 1_048_576]
        compare("784-200-100-10", fn, params, seeds, sizes, *timing, sizes[:3:2], objective=never)
    if options.quick:
        return
    if "resnet" in options.parts:
        # The rate doesn't depend on the weights, so nothing is downloaded.
        params = jax.device_put(resnet.random_params(jax.random.key(0)))
        seeds = np.random.default_rng(0).random((16, *resnet.INPUT_SHAPE), np.float32)
        sizes = [8, 32] if small else [64, 256, 1024]
        compare("ResNet-18", resnet.apply, params, seeds, sizes, *timing, domain=domains.box(0, 1))
    if "faults" in options.parts:
        search.main(["--methods", "guided", "--keys", "3", "--jobs", options.jobs])


if __name__ == "__main__":
    main()
