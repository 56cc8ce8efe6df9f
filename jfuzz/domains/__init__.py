"""Which inputs are valid. A pytree of domains gives one to each part of the example."""

from jfuzz.domains.basic import ball, box, fixed, from_seeds, masked, relative
from jfuzz.domains.images import image_transforms
from jfuzz.domains.probabilities import simplex
from jfuzz.domains.projected import custom
from jfuzz.domains.random_keys import keys
from jfuzz.domains.space import sample
from jfuzz.domains.text import tokens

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
