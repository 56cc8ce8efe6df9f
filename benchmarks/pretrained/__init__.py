"""Pretrained models, loaded by name from Hugging Face into short JAX forward passes.

Each module has `apply(params, x)` for one example, `load()`, and `random_params(key)`, which has
the same shapes and needs no download. The arithmetic is in the dtype of the parameters.
"""
