"""Which inputs are valid. A pytree of domains gives one to each part of the example."""

from jfuzz.domains.basic import ball, box, fixed, from_seeds, masked, relative
from jfuzz.domains.space import sample

__all__ = ["ball", "box", "fixed", "from_seeds", "masked", "relative", "sample"]
