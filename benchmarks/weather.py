"""Photographs whose label ResNet-18 changes under fog, rain and glare, and under a camera's faults.

Each search has the same budget, and leaves a photograph once its label has changed.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import common, misclassification, rivals
from benchmarks.pretrained import resnet
from jfuzz import domains, objectives
from jfuzz._core.settings import own_settings

STRENGTH = 0.5
LANES = 8  # The default for this model on a CPU. An accelerator's would exceed the budget.
WEATHER = ("fog", "rain", "glare")
LIMITS = [{}, *({name: STRENGTH} for name in WEATHER), dict.fromkeys(WEATHER, STRENGTH)]


def photos():
    """The middle squares of the everyday photographs that ship with two libraries."""
    from PIL import Image, ImageOps
    from skimage import data
    from sklearn.datasets import load_sample_images

    whole = [*load_sample_images().images, data.stereo_motorcycle()[0]]
    whole += [data.astronaut(), data.camera(), data.chelsea(), data.coffee(), data.rocket()]
    size = resnet.INPUT_SHAPE[:2]
    return np.float32([ImageOps.fit(Image.fromarray(a).convert("RGB"), size) for a in whole]) / 255


def toy():
    """A linear model and noise, which need no download."""
    rng = np.random.default_rng(0)
    weights, images = rng.normal(size=(16 * 16 * 3, 10)), rng.random((8, 16, 16, 3), np.float32)
    return lambda weights, image: image.ravel() @ weights, jnp.float32(weights), images


def changed(fn, params, images, limits, strategy, executions, keys):
    """For each key, how many photographs get another label when they are run again alone."""
    domain = domains.image_transforms(**limits, within=domains.box(0, 1))
    options = dict(params=params, objective=objectives.label_changes(), domain=domain, per_seed=1)
    runner = rivals.runner(strategy, fn, images, batch_size=LANES, **options)
    for key in range(keys):
        campaign = runner.campaign(key, executions)
        campaign.log.worth_shrinking = lambda finding: False  # It would outlast the search.
        with campaign.clock.running(), own_settings():
            result = campaign.run()
        said = [(finding.seed_index, finding.transforms) for finding in result.findings]
        print(domain, strategy, result.failures.seed_index, *said, file=sys.stderr)
        yield misclassification.confirmed(fn, params, images, *result.failures)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--executions", type=int, default=256)
    parser.add_argument("--keys", type=int, default=1)
    options = parser.parse_args()
    common.print_machine()
    model = toy() if options.quick else (resnet.apply, resnet.load(), photos())
    strategies, budget, rows = ("guided", "uniform"), (options.executions, options.keys), []
    for limits in LIMITS[1:2] if options.quick else LIMITS:
        counts = (", ".join(map(str, changed(*model, limits, s, *budget))) for s in strategies)
        rows.append([", ".join(f"{k}={v}" for k, v in limits.items()) or "the default", *counts])
        jax.clear_caches()
    print(f"Labels changed, of {len(model[2])}, in {options.executions:,} executions\n")
    common.print_table(["transforms", *strategies], rows)


if __name__ == "__main__":
    main()
