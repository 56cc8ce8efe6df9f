"""Compares each port with the logits that its original gave in PyTorch."""

import jax
import numpy as np

from benchmarks.pretrained import distilgpt2, reference, resnet

TOLERANCE = 1e-3


def resnet_error(params):
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(jax.vmap(resnet.apply, (None, 0)))(params, reference.images())
    return _checked(resnet.NAME, logits, np.load(reference.PATH)["resnet"])


def distilgpt2_error(params):
    known, errors = np.load(reference.PATH), []
    for number, prompt in enumerate(reference.PROMPTS):
        tokens = np.int32(distilgpt2.tokenizer().encode(prompt).ids)
        np.testing.assert_array_equal(tokens, known[f"tokens{number}"])
        with jax.default_matmul_precision("highest"):
            logits = jax.jit(distilgpt2.apply)(params, tokens)[:: reference.LOGIT_STRIDE]
        errors.append(_checked(distilgpt2.NAME, logits, known[f"distilgpt2{number}"]))
    return max(errors)


def _checked(name, logits, known):
    np.testing.assert_allclose(logits, known, rtol=0, atol=TOLERANCE, err_msg=name)
    return float(np.abs(logits - known).max())
