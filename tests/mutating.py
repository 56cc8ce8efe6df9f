"""Inputs as a search would make them, without a function to run."""

import jax
import numpy as np

from jfuzz import mutators
from jfuzz._core import compiling, examples
from jfuzz._core.codes import clipped, region_of
from jfuzz._core.noise import HostNoise
from jfuzz._core.settings import own_settings
from jfuzz._core.types import choose, take
from jfuzz._jaxpr.running import lapack
from jfuzz.domains._space import Space

_NAMES = "uniform", "block_noise", "bounds", "special_values", "copies", "jitter", "gaussian"


@own_settings()
def mutants(domain, seeds, lanes=256, rounds=6):
    """Piled-up mutants and the seed of each. It also checks that a seed's code is that seed."""
    seeds = examples.as_seeds(seeds)
    space = Space(domain, examples.one_example(seeds))
    space.check(seeds)
    index = np.arange(lanes) % examples.count(seeds)
    regions = jax.device_get(compiling.jit(space.regions, compiling.HASTY)(seeds))
    region, own = region_of(regions, index), take(seeds, index)
    region = jax.tree.map(lambda a: np.broadcast_to(a, (lanes, a.shape[1])), region)

    def valid(code, region, seed):
        code = space.project(code, region)
        return code, space.decode(code, seed)

    work = lapack.work_in(valid, *take((region.home, region, own), 0))
    run = compiling.jit(lambda *args: lapack.over_rows(valid, work, *args), compiling.HASTY)
    code, noise, found = region.home, HostNoise(np.random.default_rng(0), lanes), []
    jax.tree.map(np.testing.assert_array_equal, run(code, region, own)[1], own)
    for _ in range(rounds):
        which = noise.below("mutator", len(_NAMES))
        parent = mutators.Mutation(code, *region, code, noise, space.layout)
        for number, name in enumerate(_NAMES):
            code = choose(which == number, clipped(getattr(mutators, name)()(parent), region), code)
        code, inputs = jax.device_get(run(code, region, own))
        found.append((inputs, own))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *found)
