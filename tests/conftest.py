import gc
import signal

import jax
import numpy as np
import platformdirs
import pytest

# The answers come from NumPy, and a GPU's or TPU's products are coarser unless told otherwise.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session", autouse=True)
def cache_outside_the_home(tmp_path_factory):
    """For the `jfuzz` command, in this process and in those that it starts."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platformdirs, "user_cache_path", lambda *_, **__: folder / "jfuzz")
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder / "started"))
        yield


@pytest.fixture(autouse=True)
def same_draws_in_any_order(request):
    """Each test leaves its module's random generators as it found them."""
    found = [a for a in vars(request.module).values() if isinstance(a, np.random.Generator)]
    states = [rng.bit_generator.state for rng in found]
    yield
    for rng, state in zip(found, states):
        rng.bit_generator.state = state


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_as_in_a_terminal():
    """A job in the background starts with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def pytest_collection_finish():
    """Otherwise each full collection of garbage walks all that was imported."""
    gc.collect()
    gc.freeze()
