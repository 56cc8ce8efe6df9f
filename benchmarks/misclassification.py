"""Images whose class changes: against Foolbox's PGD in equal wall time, and under image transforms.

Both sides get the same seconds, compilation included. PGD restarts on the images that are left.
"""

import importlib.util
import math
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import common, mnist, rivals
from jfuzz import domains, objectives, strategies
from jfuzz._core.clock import Clock
from jfuzz._core.settings import own_settings

RADII = (0.03, 0.05, 0.08)


def rounded_logits(params, image):
    """Activations in steps of 1/8, as on integer hardware. The gradient is zero everywhere."""
    for kernel, bias in params[:-1]:
        image = jnp.round(8 * jax.nn.relu(image @ kernel + bias)) / 8
    return image @ params[-1][0] + params[-1][1]


def confirmed(fn, params, images, inputs, index, radius=math.inf):
    """How many images have an input nearby that, run alone, gets another class."""
    label = jax.jit(lambda params, x: fn(params, x).argmax())
    return len(
        {
            n
            for x, n in zip(np.asarray(inputs), np.asarray(index).tolist())
            if label(params, x) != label(params, images[n])
            and np.abs(x - images[n]).max() <= radius + 1e-6
        }
    )


def with_pgd(fn, params, images, radius, seconds):
    import foolbox

    started, inputs, index = time.perf_counter(), [], []
    compiled = jax.jit(fn)
    model = foolbox.JAXModel(lambda batch: compiled(params, batch), bounds=(-1, 1))
    labels, left = compiled(params, images).argmax(1), np.arange(len(images))
    while time.perf_counter() - started < seconds and len(left):
        # A batch of a new size would compile again, so the images that are left fill all rows.
        rows = np.resize(left, len(images))
        attack = foolbox.attacks.LinfPGD(steps=40, rel_stepsize=0.1)
        _, found, broken = attack(model, jnp.asarray(images[rows]), labels[rows], epsilons=radius)
        if time.perf_counter() - started < seconds:
            inputs += list(np.asarray(found)[np.asarray(broken)])
            index += list(rows[np.asarray(broken)])
            left = np.setdiff1d(left, index)
    return confirmed(fn, params, images, inputs, index, radius)


def with_jfuzz(fn, params, images, domain, strategy, seconds=math.inf, executions=math.inf):
    started = time.perf_counter()
    options = dict(objective=objectives.label_changes(), strategy=strategy, per_seed=1)
    runner = common.Runner(fn, images, params=params, domain=domain, **options)
    campaign = runner.campaign(0, executions)
    # Outside its `running`, a clock takes compilation for searching.
    campaign.clock = Clock(seconds - (time.perf_counter() - started))
    with own_settings():
        return campaign.run().failures


def against_pgd(params, images, radii, seconds):
    rows = []
    for fn in (mnist.logits, rounded_logits):
        for radius in radii:
            ball = domains.ball(radius, within=domains.box(-1, 1))
            jax.clear_caches()
            found = with_jfuzz(fn, params, images, ball, strategies.guided(), seconds)
            jax.clear_caches()
            theirs = with_pgd(fn, params, images, radius, seconds)
            rows.append(
                [fn.__name__, radius, confirmed(fn, params, images, *found, radius), theirs]
            )
            print(*rows[-1], file=sys.stderr)
    print(f"Images broken, of {len(images)}, in {seconds:g} s\n")
    common.print_table(["network", "radius", "jfuzz", "PGD"], rows)


def against_baselines(params, images, names, executions):
    rows, pixels = [], domains.box(-1, 1)
    for label, domain in (
        (f"ball({RADII[1]})", domains.ball(RADII[1], within=pixels)),
        ("image_transforms()", domains.image_transforms(shape=(28, 28), within=pixels)),
    ):
        rows.append([label])
        for name in names:
            strategy = getattr(strategies, name)()
            found = with_jfuzz(
                mnist.logits, params, images, domain, strategy, executions=executions
            )
            rows[-1].append(confirmed(mnist.logits, params, images, *found))
    print(f"Images broken, of {len(images)}, in {executions:,} executions\n")
    common.print_table(["domain", *names], rows)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--only", choices=["pgd", "baselines"])
    parser.add_argument("--seconds", type=float, default=30.0)
    options = rivals.parser_options(parser)
    params = mnist.trained(100 if options.quick else 35_000)
    images = mnist.digits()[0][: 8 if options.quick else 200]
    common.print_machine()
    if options.quick:
        return against_baselines(params, images, ["deephunter"], 1024)
    if not importlib.util.find_spec("foolbox"):
        print("Foolbox is not installed, so PGD is left out.")
    elif options.only != "baselines":
        against_pgd(params, images, RADII, options.seconds)
    if options.only != "pgd":
        against_baselines(params, images, [*options.strategies, "deephunter"], 10_000)


if __name__ == "__main__":
    main()
