"""Which inputs are valid. A pytree of domains gives one to each part of the example."""

from jfuzz.domains._basic import ball, box, fixed, from_seeds, masked, relative
from jfuzz.domains._images import image_transforms
from jfuzz.domains._probabilities import simplex
from jfuzz.domains._projected import custom
from jfuzz.domains._random_keys import keys
from jfuzz.domains._space import sample
from jfuzz.domains._text import tokens

__all__ = [
    "ball",
    "box",
    "custom",
    "fixed",
    "from_seeds",
    "image_transforms",
    "keys",
    "masked",
    "relative",
    "sample",
    "simplex",
    "tokens",
]
