"""ResNet-18 (He et al., CVPR 2016), with the ImageNet weights of Wightman et al. (2021)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.pretrained import weights

NAME = "timm/resnet18.a1_in1k"
INPUT_SHAPE = (224, 224, 3)
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_STATISTICS = ("weight", "bias", "running_mean", "running_var")


def apply(params, image):
    """The 1,000 logits of one RGB image, [height, width, 3] in [0, 1]."""

    @weights.scoped
    def convolve(x, conv, norm, stride=1):
        kernel = params[f"{conv}.weight"]
        padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layout)
        scale, bias, mean, variance = (params[f"{norm}.{name}"] for name in _STATISTICS)
        return (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + bias

    dtype = params["fc.bias"].dtype
    x = (image.astype(dtype) - jnp.array(_MEAN, dtype)) / jnp.array(_STD, dtype)
    x = jax.nn.relu(convolve(x[None], "conv1", "bn1", 2))
    edges = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)
    for block, narrow, wide in _blocks():
        y = jax.nn.relu(convolve(x, f"{block}.conv1", f"{block}.bn1", wide // narrow))
        if wide > narrow:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = jax.nn.relu(x + convolve(y, f"{block}.conv2", f"{block}.bn2"))
    return x.mean((0, 1, 2)) @ params["fc.weight"] + params["fc.bias"]


def load():
    stored = weights.download(NAME)
    axes = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}
    return {
        name: jnp.asarray(stored[name].transpose(axes[len(shape)])) for name, shape in _shapes()
    }


def random_params(key=0):
    rng = weights.generator(key)

    def draw(name, shape):
        if len(shape) > 1:
            return rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[:-1]))
        return np.full(shape, name.endswith(("weight", "running_var")), np.float32)

    return {name: jnp.asarray(draw(name, shape)) for name, shape in _shapes()}


def photos(n, size=224):
    """`n` square crops of the two photographs that ship with scikit-learn. Needs Pillow."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    whole, rng, crops = load_sample_images().images, np.random.default_rng(0), []
    for number in range(n):
        photo = whole[number % 2]
        side = rng.integers(300, len(photo) + 1)
        top, left = (rng.integers(0, length - side + 1) for length in photo.shape[:2])
        crop = Image.fromarray(photo[top : top + side, left : left + side])
        crops.append(np.asarray(crop.resize((size, size), Image.Resampling.BICUBIC)))
    return np.float32(crops) / 255


def _blocks():
    widths = (64, 64, 128, 256, 512)
    for stage in range(1, 5):
        yield f"layer{stage}.0", widths[stage - 1], widths[stage]
        yield f"layer{stage}.1", widths[stage], widths[stage]


def _shapes():
    def layer(conv, norm, side, inputs, outputs):
        yield f"{conv}.weight", (side, side, inputs, outputs)
        yield from ((f"{norm}.{name}", (outputs,)) for name in _STATISTICS)

    yield from layer("conv1", "bn1", 7, 3, 64)
    for block, narrow, wide in _blocks():
        yield from layer(f"{block}.conv1", f"{block}.bn1", 3, narrow, wide)
        yield from layer(f"{block}.conv2", f"{block}.bn2", 3, wide, wide)
        if wide > narrow:
            yield from layer(f"{block}.downsample.0", f"{block}.downsample.1", 1, narrow, wide)
    yield from (("fc.weight", (512, 1000)), ("fc.bias", (1000,)))
