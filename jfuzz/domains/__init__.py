"""A domain says which inputs are valid. jfuzz tries no input outside it.

Pass one as `domain=`. A pytree of domains gives each part of the example its own.
"""

from jfuzz.domains._arrays import arrays, size
from jfuzz.domains._basic import ball, box, fixed, from_seeds, masked, relative
from jfuzz.domains._derived import derived
from jfuzz.domains._images import image_transforms
from jfuzz.domains._probabilities import simplex
from jfuzz.domains._projected import custom
from jfuzz.domains._random_keys import keys
from jfuzz.domains._space import sample
from jfuzz.domains._structured import increasing, positive_definite, rotations, sphere
from jfuzz.domains._text import tokens

__all__ = [
    "arrays",
    "ball",
    "box",
    "custom",
    "derived",
    "fixed",
    "from_seeds",
    "image_transforms",
    "increasing",
    "keys",
    "masked",
    "positive_definite",
    "relative",
    "rotations",
    "sample",
    "simplex",
    "size",
    "sphere",
    "tokens",
]
