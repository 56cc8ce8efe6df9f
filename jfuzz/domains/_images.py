"""Changes by a camera or the weather. The code holds their strengths, so they never pile up."""

from __future__ import annotations

import dataclasses
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

from jfuzz._core.codes import Region
from jfuzz._core.noise import Noise
from jfuzz._core.types import Array, InputError, PyTree, is_float, is_integer
from jfuzz.domains import _intervals as intervals
from jfuzz.domains._base import Chart, Domain, Leaf, leaves_of
from jfuzz.domains._basic import as_box
from jfuzz.domains._resolving import charts_of
from jfuzz.domains._weather import WEATHER, veils

MILD = {
    "brightness": 0.1,
    "contrast": 0.2,
    "blur": 1.0,
    "noise": 0.02,
    "shift": 0.05,
    "scale": 0.1,
    "shear": 5.0,
    "rotation": 10.0,
}
_BELOW = {"contrast": 1.0, "scale": 1.0, "shift": 1.0, "shear": 90.0}
_KNOBS = {name: (name, *weather.knobs) for name, weather in WEATHER.items()}
_KNOBS |= {"shift": ("shift down", "shift right"), "noise": ("noise", "pattern")}
_ONE_SIDED = ("blur", "noise", "pattern", *WEATHER)
_UNITS = {"blur": " px", "shear": " degrees", "rotation": " degrees"}
_PATTERNS = 1024  # Of noise.
# Knobs that only arrange a transform, and their ranges, which no limit changes.
_ARRANGING = {"pattern": _PATTERNS} | {k: 1 for weather in WEATHER.values() for k in weather.knobs}
_MOST_CHANNELS = 4
_SHARP = 1e-3  # A variance that keeps a blur of 0 finite, and gives no weight to the next pixel.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ImageTransforms(Domain):
    limits: dict[str, float]
    within: PyTree
    shape: tuple[int, ...] | None

    def charts(self, like: PyTree) -> list[Chart]:
        leaves = leaves_of(like)
        boxes = [None] * len(leaves) if self.within is None else charts_of(self.within, like)
        usable = [box for box in boxes if box is None or isinstance(box, intervals.Bounded)]
        if len(usable) < len(boxes):
            raise InputError("within must be box(low, high) without a step: the range of a pixel.")
        return [ImageChart(leaf, self, box) for leaf, box in zip(leaves, usable)]

    def __repr__(self) -> str:
        options = [f"{name}={limit:g}" for name, limit in self.limits.items()]
        options += [f"within={self.within!r}"] * (self.within is not None)
        options += [f"shape={self.shape}"] * (self.shape is not None)
        return f"image_transforms({', '.join(options)})"


class ImageChart(Chart):
    """Each element of the code turns one knob, as a share of its limit. At 0 nothing changes."""

    is_maskable = False

    def __init__(self, leaf: Leaf, domain: ImageTransforms, box: intervals.Bounded | None) -> None:
        self.leaf, self.box, self.shape = leaf, box, domain.shape or leaf.shape
        if not (is_float(leaf) or is_integer(leaf)) or len(self.shape) not in (2, 3):
            raise InputError(
                f"{leaf.name} is {leaf.dtype}{list(leaf.shape)}, not an image of [H, W], [H, W, C] "
                "or [C, H, W]. For a flat one give shape=(H, W); for other leaves, a pytree of "
                "domains such as {'image': image_transforms(), 'label': fixed()}."
            )
        if math.prod(self.shape) != math.prod(leaf.shape):
            raise InputError(f"shape={self.shape} doesn't fit {leaf.name} of shape {leaf.shape}.")
        if box and WEATHER.keys() & domain.limits and not np.isfinite(box.given).all():
            raise InputError("Weather needs a finite range of pixels: within=box(black, white).")
        first = len(self.shape) == 3 and self.shape[0] <= _MOST_CHANNELS < self.shape[2]
        self.channel_axis = 0 if first else 2
        self.limits = {
            knob: _ARRANGING.get(knob, limit)
            for name, limit in domain.limits.items()
            for knob in _KNOBS.get(name, (name,))
        }
        self.code = jax.ShapeDtypeStruct((len(self.limits),), np.float32)
        if box is not None:
            self.hull = box.hull

    def region(self, seeds: Array) -> Region:
        low = jnp.array([[0 if knob in _ONE_SIDED else -1 for knob in self.limits]], jnp.float32)
        return Region(low, jnp.ones_like(low), jnp.zeros((len(seeds), low.size), jnp.float32))

    def decode(self, code: Array, seed: Array) -> Array:
        image = self.unrounded(code, seed)
        return (image if is_float(seed) else jnp.round(image)).astype(seed.dtype)

    def unrounded(self, code: Array, seed: Array) -> Array:
        wide = jnp.float64 if seed.dtype == np.float64 else jnp.float32
        ends = [b[0] for b in self.box.bounds(seed)] if self.box else [seed.min(), seed.max()]
        low, high = (end.astype(wide) for end in ends)
        by = {k: code[n].astype(wide) * limit for n, (k, limit) in enumerate(self.limits.items())}
        stacked = seed.astype(wide).reshape((*self.shape, 1)[:3])
        image = jnp.moveaxis(stacked, self.channel_axis, 0)
        if by.keys() & {"shift down", "scale", "shear", "rotation"}:
            image = _warped(image, by)
        if "blur" in by:
            image = _blurred(image, by["blur"], math.ceil(3 * self.limits["blur"]))
        planes = image.shape

        def as_leaf(a: Array) -> Array:
            return jnp.moveaxis(jnp.broadcast_to(a, planes), 0, self.channel_axis).reshape(
                seed.shape
            )

        image = as_leaf(image)
        for cover, grey in veils(by, planes[1], planes[2], image.dtype):
            image += as_leaf(cover) * (low + grey * (high - low) - image)
        if "contrast" in by:
            image += by["contrast"] * (image - image.mean())
        if "brightness" in by:
            image += by["brightness"] * (high - low)
        if "noise" in by:
            grain = Noise(jnp.uint32(1), jnp.uint32(1)).fold(by["pattern"].astype(jnp.int32))
            image += by["noise"] * (high - low) * grain.normal("grain", seed.shape).astype(wide)
        return jnp.where(image < low, low, jnp.where(image > high, high, image))

    def describe(self, code: np.ndarray) -> str:
        amounts = {
            k: share * limit for (k, limit), share in zip(self.limits.items(), code.tolist())
        }
        return ", ".join(
            _said(knob, amounts) for knob in amounts if amounts[knob] and knob not in _ARRANGING
        )

    def check(self, seeds: np.ndarray) -> None:
        (self.box or intervals.Interval(self.leaf)).check(seeds)


def _said(knob: str, amounts: dict[str, float]) -> str:
    if knob in _UNITS:
        return f"{knob} {amounts[knob]:.3g}{_UNITS[knob]}"
    weather = WEATHER.get(knob)
    how = weather.say(*(amounts[k] for k in weather.knobs)) if weather else ""
    return f"{knob} {100 * amounts[knob]:.3g}%{how}"


def _warped(image: Array, by: dict[str, Array]) -> Array:
    """One bilinear resampling for all the geometry. Beyond its edge, the image repeats the edge."""
    _, height, width = image.shape
    zero = jnp.zeros((), image.dtype)
    down, right, scale, shear, rotation = (
        by.get(knob, zero) for knob in ("shift down", "shift right", "scale", "shear", "rotation")
    )
    rows, columns = jnp.indices((height, width), image.dtype)
    middle = (height - 1) / 2, (width - 1) / 2
    y, x = rows - middle[0] - down * height, columns - middle[1] - right * width
    cos, sin = jnp.cos(jnp.radians(rotation)), jnp.sin(jnp.radians(rotation))
    y, x = (cos * y + sin * x) / (1 + scale), (cos * x - sin * y) / (1 + scale)
    source = [y + middle[0], x + jnp.tan(jnp.radians(shear)) * y + middle[1]]
    return jax.vmap(lambda channel: map_coordinates(channel, source, 1, "nearest"))(image)


def _blurred(image: Array, sigma: Array, reach: int) -> Array:
    offsets = np.arange(-reach, reach + 1).astype(image.dtype)
    weights = jax.nn.softmax(-0.5 * offsets**2 / (sigma**2 + _SHARP))
    for axis in (1, 2):
        padding = [(reach, reach) if n == axis else (0, 0) for n in range(3)]
        padded, size = jnp.pad(image, padding, "edge"), image.shape[axis]
        image = sum(
            weights[n] * jax.lax.slice_in_dim(padded, n, n + size, axis=axis)
            for n in range(len(offsets))
        )
    return image


def image_transforms(
    *,
    brightness: float | None = None,
    contrast: float | None = None,
    blur: float | None = None,
    noise: float | None = None,
    shift: float | None = None,
    scale: float | None = None,
    shear: float | None = None,
    rotation: float | None = None,
    fog: float | None = None,
    rain: float | None = None,
    glare: float | None = None,
    within: PyTree = None,
    shape: tuple[int, ...] | None = None,
) -> Domain:
    """The seed image under each named transform, applied once, up to the given limit either way.

    With none named, all but the weather apply at mild limits. An image is `[H, W]`, `[H, W, C]` or
    `[C, H, W]`.

    Args:
        brightness: Added to every pixel, as a share of the pixel range.
        contrast: The distance from the mean grows or shrinks by this share.
        blur: The standard deviation of a Gaussian blur, in pixels.
        noise: The standard deviation of Gaussian noise, as a share of the pixel range.
        shift: A share of the height and of the width.
        scale: The image grows or shrinks by this share.
        shear, rotation: In degrees.
        fog: From 0 to 1, the share of a typical pixel that patchy fog hides.
        rain: From 0 to 1, for none to a downpour, which slants by up to 30 degrees.
        glare: From 0 to 1, for none to a dazzling sun anywhere in the frame.
        within: The pixel range, as `box(low, high)`. By default, that of each seed.
        shape: The image's shape, if the leaf is flat.

    >>> image_transforms(rotation=15, brightness=0.2)
    image_transforms(brightness=0.2, rotation=15)
    """
    given = dict(zip(MILD, (brightness, contrast, blur, noise, shift, scale, shear, rotation)))
    given |= {"fog": fog, "rain": rain, "glare": glare}
    limits = {name: limit for name, limit in given.items() if limit is not None} or MILD
    for name, limit in limits.items():
        if name in WEATHER and not (isinstance(limit, numbers.Real) and 0 <= float(limit) <= 1):
            raise InputError(
                f"{name} must be one number, its greatest strength: from 0 to 1, not {limit!r}."
            )
        below = _BELOW.get(name, math.inf)
        if not (isinstance(limit, numbers.Real) and 0 <= float(limit) < below):
            raise InputError(
                f"{name} must be one number, the largest change either way: at least 0"
                f"{f' and below {below:g}' * (name in _BELOW)}, not {limit!r}."
            )
    if not any(limits.values()):
        raise InputError("Every named transform has a limit of 0. Name those that should apply.")
    if shape is not None and np.shape(shape) not in ((2,), (3,)):
        raise InputError(f"shape must be (H, W), (H, W, C) or (C, H, W), not {shape!r}.")
    used = {name: float(limit) for name, limit in limits.items() if limit}
    return ImageTransforms(used, as_box(within), None if shape is None else tuple(shape))
