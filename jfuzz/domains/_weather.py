"""Fog, rain and glare, each as a veil: a grey that covers some share of every pixel.

Lengths are shares of the image's size, so the weather looks the same at any resolution. The
constants were chosen by eye, on photographs. Changing one changes what a saved code means.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfuzz._core.noise import Noise
from jfuzz._core.types import Array

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly over a turn, however many there are.

_FOG_GREY = 0.85
_FOG_WAVES = np.geomspace(0.5, 10, 32)  # Cycles across the image.
_PATCHINESS, _DEPTH = 0.5, 1.2  # The spread of the log density, and its rise toward the top.

_CLOUD_GREY, _CLOUD_COVER, _DROP_GREY = 0.45, 0.35, 0.95
# From far to near: a streak's width and length, and how much of the scene it hides.
_SHEETS = (1 / 110, 1 / 14, 0.5), (1 / 85, 1 / 8, 0.7), (1 / 60, 1 / 5, 0.9)
_LEAST_WIDTH = 2.0  # Pixels. Thinner streaks would fall between them.
_MOST_SLANT = 30.0  # Degrees.
_FAINTNESS = 4  # The power of a uniform draw. Most streaks are faint, and a few are bright.

_SUN, _HALO = 0.1, 0.35  # Radii.
_SUN_OPACITY, _HALO_OPACITY = 8.0, 2.0  # Optical depths at the middle.
_RAYS, _RAY_WIDTH, _RAY_OPACITY = 4, 0.015, 1.2  # Lines through the sun, as an aperture makes.


class Veil(NamedTuple):
    cover: Array  # From 0 to 1, for each pixel or for all.
    grey: float  # A share of the pixel range.


class Grid(NamedTuple):
    """Where each row and column lies, from the middle, in shares of the image's mean side."""

    y: Array  # [H, 1]
    x: Array  # [1, W]
    pixel: float

    @classmethod
    def of(cls, height: int, width: int, dtype: np.dtype) -> Grid:
        pixel = (height * width) ** -0.5
        y, x = (((np.arange(n) - (n - 1) / 2) * pixel).astype(dtype) for n in (height, width))
        return cls(y[:, None], x[None], pixel)

    @property
    def sides(self) -> tuple[float, float]:
        return self.y.size * self.pixel, self.x.size * self.pixel


def _fog(grid: Grid, strength: Array, drift: Array) -> list[Veil]:
    """Haze that thickens with distance, in fractal patches as Hendrycks and Dietterich's does.

    A photograph has no depth, so higher stands for farther.
    """
    turns = 2 * np.pi * _GOLDEN * np.arange(len(_FOG_WAVES))
    heights = _FOG_WAVES**-0.75 / np.sqrt(np.sum(_FOG_WAVES**-1.5) / 2)
    waves = 2 * np.pi * _FOG_WAVES
    heights, down, across, start = (
        a.astype(grid.y.dtype)
        for a in (heights, waves * np.sin(turns), waves * np.cos(turns), turns**2 % (2 * np.pi))
    )
    # The sum of plane waves, as two products, since sin(a + b) separates rows from columns.
    a, b = grid.y * down + start + np.pi * drift, across[:, None] * grid.x
    patches = jnp.matmul(
        jnp.concatenate([heights * jnp.sin(a), heights * jnp.cos(a)], 1),
        np.concatenate([np.cos(b), np.sin(b)]),
        precision=lax.Precision.HIGHEST,
    )
    fog = strength * jnp.exp(_PATCHINESS * patches - _DEPTH * grid.y / grid.sides[0])
    return [Veil(fog / (fog + (1 - strength)), _FOG_GREY)]


def _rain(grid: Grid, strength: Array, slant: Array, fall: Array) -> list[Veil]:
    """A dull sky, and sheets of streaks. Each streak fades out at the edges of its own cell."""
    angle = jnp.radians(_MOST_SLANT * slant)
    along = jnp.cos(angle) * grid.y + jnp.sin(angle) * grid.x - fall
    across = jnp.cos(angle) * grid.x - jnp.sin(angle) * grid.y
    clear: Array = 1
    for number, (width, length, opacity) in enumerate(_SHEETS):
        zoom = max(1, _LEAST_WIDTH * grid.pixel / width)
        columns = across / (zoom * width) + _GOLDEN * number
        column = Noise(jnp.uint32(number), jnp.uint32(1)).fold(_cell(columns))
        rows = along / (zoom * length) + column.uniform("start")
        brightness = column.fold(_cell(rows)).uniform("brightness") ** _FAINTNESS
        clear *= 1 - strength * opacity * brightness * _bump(columns) ** 2 * _bump(rows)
    return [Veil(_CLOUD_COVER * strength, _CLOUD_GREY), Veil(1 - clear, _DROP_GREY)]


def _cell(place: Array) -> Array:
    return jnp.floor(place).astype(jnp.int32)


def _bump(place: Array) -> Array:
    """0 at whole numbers, and 1 halfway between them."""
    within = place - jnp.floor(place)
    return 4 * within * (1 - within)


def _glare(grid: Grid, strength: Array, down: Array, right: Array) -> list[Veil]:
    """The sun or a headlight in the frame: a disc, its rays, and a wide halo."""
    y, x = grid.y - down * grid.sides[0] / 2, grid.x - right * grid.sides[1] / 2
    squared = y**2 + x**2
    angles = np.pi * (np.arange(_RAYS) + _GOLDEN) / _RAYS
    width = max(_RAY_WIDTH, grid.pixel)
    rays = sum(
        _glow((float(np.cos(a)) * y + float(np.sin(a)) * x) ** 2, width) ** 2 for a in angles
    )
    halo = _glow(squared, _HALO)
    light = _SUN_OPACITY * _glow(squared, _SUN) ** 2 + halo * (_HALO_OPACITY + _RAY_OPACITY * rays)
    return [Veil(-jnp.expm1(-strength * light), 1.0)]


def _glow(squared_distance: Array, radius: float) -> Array:
    return 1 / (1 + squared_distance / radius**2)


def _say_rain(slant: float, fall: float) -> str:
    return f" slanting {_MOST_SLANT * slant:.3g} degrees" if slant else ""


def _say_glare(down: float, right: float) -> str:
    return f" from {50 * (1 + down):.0f}% down and {50 * (1 + right):.0f}% across"


class Weather(NamedTuple):
    """Its `knobs` go from -1 to 1. They arrange the weather, and do nothing at a strength of 0."""

    knobs: tuple[str, ...]
    veils: Callable[..., list[Veil]]
    say: Callable[..., str]


WEATHER = {
    "fog": Weather(("fog drift",), _fog, lambda drift: ""),
    "rain": Weather(("rain slant", "rain fall"), _rain, _say_rain),
    "glare": Weather(("glare down", "glare right"), _glare, _say_glare),
}


def veils(by: Mapping[str, Array], height: int, width: int, dtype: np.dtype) -> list[Veil]:
    """Those of the weather that has knobs in `by`, from far to near."""
    grid = Grid.of(height, width, dtype)
    return [
        veil
        for name, weather in WEATHER.items()
        if name in by
        for veil in weather.veils(grid, by[name], *(by[knob] for knob in weather.knobs))
    ]
