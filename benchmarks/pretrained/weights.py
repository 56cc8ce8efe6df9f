"""Weights as a flat dict of arrays, under their names in the checkpoint."""

import jax
import numpy as np


def download(name):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(name, "model.safetensors"))


def generator(key):
    """NumPy draws, since JAX would compile one program for each shape."""
    words = key if isinstance(key, int) else np.asarray(jax.random.key_data(key)).tolist()
    return np.random.default_rng(words)


def scoped(layer):
    """Puts `layer(x, name, ...)` in a scope of that name, as a module of Flax would be."""

    def call(x, name, *args):
        with jax.named_scope(name):
            return layer(x, name, *args)

    return call
