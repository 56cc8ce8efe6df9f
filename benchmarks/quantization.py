"""TensorFuzz's quantization experiment: where does a float16 or an int8 copy change the class?"""

import importlib.util

import flax.linen as nn
import jax
import numpy as np

from benchmarks import common, mnist, rivals
from jfuzz import domains, objectives, references

RADIUS, EXECUTIONS = 0.4, 2000


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in mnist.WIDTHS[1:-1]:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(mnist.WIDTHS[-1])(x)


def int8_copy():
    import qwix

    rule = qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")
    model = qwix.quantize_model(Classifier(), qwix.PtqProvider([rule]))
    abstract = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 784), np.float32))

    def logits(params, image):
        layers = {f"Dense_{n}": {"kernel": w, "bias": b} for n, (w, b) in enumerate(params)}
        quantized = qwix.quantize_params(layers, abstract["params"])
        return model.apply({"params": quantized}, image[None])[0]

    return logits


def disagreements(name, copy, params, count):
    """Per image, the executions to a disagreement or None. Each image has a search of its own."""
    both = jax.jit(mnist.logits), jax.jit(copy)
    differs = lambda x: both[0](params, x).argmax() != both[1](params, x).argmax()
    images = [image for image in mnist.digits()[0][: 2 * count] if not differs(image)][:count]
    options = dict(params=params, objective=objectives.label_differs_from(copy), per_seed=1)
    domain = domains.ball(RADIUS, within=domains.box(-1, 1))
    runner = rivals.runner(
        name, mnist.logits, images[0][None], domain=domain, batch_size=16, **options
    )
    found = []
    for key, image in enumerate(images):
        runner.seeds = image[None]
        near = lambda x, image=image: np.abs(np.float64(x) - image).max() <= RADIUS
        fails = lambda x, near=near: differs(x) and near(x) and np.abs(x).max() <= 1
        found.append(rivals.first_finding(runner, key, EXECUTIONS, fails))
    return found


def main():
    options = rivals.parser_options(common.parser(__doc__))
    params = mnist.trained(100 if options.quick else 35_000)
    copies = {"float16": references.in_dtype(mnist.logits, "float16")}
    if not importlib.util.find_spec("qwix"):
        print("Qwix is not installed, so int8 is left out.")
    elif not options.quick:
        copies["Qwix int8"] = int8_copy()
    common.print_machine()
    count, rows = 2 if options.quick else 100, []
    for kind, copy in copies.items():
        found = (disagreements(name, copy, params, count) for name in options.strategies)
        rows.append([kind, *map(rivals.summary, found)])
    print(f"Median executions (images with a disagreement within {EXECUTIONS:,})\n")
    common.print_table(["copy", *options.strategies], rows)


if __name__ == "__main__":
    main()
