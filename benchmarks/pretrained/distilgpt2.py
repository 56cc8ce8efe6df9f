"""DistilGPT2, Hugging Face's six-layer distillation of GPT-2 (Radford et al., 2019)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.pretrained import weights

NAME = "distilbert/distilgpt2"
VOCAB_SIZE = 50_257
_LAYERS, _HEADS, _WIDTH, _POSITIONS = 6, 12, 768, 1024


def apply(params, tokens):
    """The logits of the token that follows one sequence of token ids."""

    @weights.scoped
    def dense(x, name):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    @weights.scoped
    def normalize(x, name):
        # In float32 whatever the dtype, as the LayerNorms of PyTorch and Flax do.
        centred = x.astype(jnp.float32) - x.mean(-1, jnp.float32, keepdims=True)
        unit = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
        return unit.astype(x.dtype) * params[f"{name}.weight"] + params[f"{name}.bias"]

    @weights.scoped
    def attend(x, name):
        projected = dense(x, f"{name}.c_attn").reshape(len(x), 3, _HEADS, -1)
        query, key, value = projected.swapaxes(0, 1)
        scores = jnp.einsum("qhd,khd->hqk", query, key) / math.sqrt(_WIDTH // _HEADS)
        scores = jnp.where(np.tri(len(x), dtype=bool), scores, jnp.finfo(x.dtype).min)
        mixed = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), value)
        return dense(mixed.reshape(x.shape), f"{name}.c_proj")

    @weights.scoped
    def feed_forward(x, name):
        wide = jax.nn.gelu(dense(x, f"{name}.c_fc"), approximate=True)
        return dense(wide, f"{name}.c_proj")

    x = params["wte.weight"][tokens] + params["wpe.weight"][: len(tokens)]
    for layer in range(_LAYERS):
        x += attend(normalize(x, f"h.{layer}.ln_1"), f"h.{layer}.attn")
        x += feed_forward(normalize(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp")
    return params["wte.weight"] @ normalize(x[-1], "ln_f")


def load():
    stored = weights.download(NAME)
    return {name: jnp.asarray(stored.pop(f"transformer.{name}")) for name, _ in _shapes()}


def random_params(key=0):
    rng = weights.generator(key)

    def draw(name, shape):
        if len(shape) > 1:
            return (rng.random(shape, np.float32) - 0.5) * 0.07
        return np.full(shape, name.endswith("weight"), np.float32)

    return {name: jnp.asarray(draw(name, shape)) for name, shape in _shapes()}


def tokenizer():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))


def _shapes():
    def affine(name, *shape):
        return (f"{name}.weight", shape), (f"{name}.bias", shape[-1:])

    yield from (("wte.weight", (VOCAB_SIZE, _WIDTH)), ("wpe.weight", (_POSITIONS, _WIDTH)))
    for layer in range(_LAYERS):
        yield from affine(f"h.{layer}.ln_1", _WIDTH)
        yield from affine(f"h.{layer}.attn.c_attn", _WIDTH, 3 * _WIDTH)
        yield from affine(f"h.{layer}.attn.c_proj", _WIDTH, _WIDTH)
        yield from affine(f"h.{layer}.ln_2", _WIDTH)
        yield from affine(f"h.{layer}.mlp.c_fc", _WIDTH, 4 * _WIDTH)
        yield from affine(f"h.{layer}.mlp.c_proj", 4 * _WIDTH, _WIDTH)
    yield from affine("ln_f", _WIDTH)
