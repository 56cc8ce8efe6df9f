"""Faults whose line is not where the result goes wrong. Each marks that line with a comment."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfuzz
from jfuzz import domains, objectives

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)
rng = np.random.default_rng(0)
KEYS = np.float32(rng.uniform(-1, 1, (5, 3)))
EARLIER = np.tri(5, dtype=bool)


def explained(fn, x, objective=None):
    (finding,) = jfuzz.explain(fn, x, objective=objective).findings
    return finding


def softmax_in_blocks(keys):
    tiles = jnp.pad(keys, ((0, 3), (0, 0))).reshape(2, 4, 3)  # here
    weights = jnp.exp(jnp.einsum("qd,bkd->qbk", KEYS, tiles))
    return weights[:, 0, 0] / weights.sum((1, 2))


def peak_in_blocks(x):
    padded = jnp.concatenate([-jnp.abs(x[:, 0]), jnp.zeros(3)])  # here
    return padded.reshape(2, 4).max(1).max()


def product_in_a_loop(x):
    def step(total, row):
        return total * jnp.pad(row, (0, 1)).prod(), None  # here

    return lax.scan(step, 1.0, 1 + x)[0]


@pytest.mark.parametrize(
    "fn, reference",
    [
        (softmax_in_blocks, lambda keys: jax.nn.softmax(KEYS @ keys.T)[:, 0]),
        slow(peak_in_blocks, lambda x: -jnp.abs(x[:, 0]).min()),
        slow(product_in_a_loop, lambda x: (1 + x).prod()),
    ],
)
def test_padding_that_reaches_the_result_is_named(fn, reference):
    site = explained(fn, KEYS, objectives.differs_from(reference)).site
    assert site.source.endswith("# here")


@pytest.mark.slow
def test_harmless_padding_is_not_blamed_for_another_fault():
    def total(x):
        return jnp.pad(x, ((0, 3), (0, 0))).reshape(2, 4, 3).sum() * 1.1

    assert explained(total, KEYS, objectives.differs_from(jnp.sum)).site.primitive == "mul"


def whole_blocks(x):
    tiles = x[: len(x) // 2 * 2].reshape(-1, 2, 3)  # here
    return tiles.sum((0, 1))


def block_by_block(x, count):
    def add(i, total):
        return total + lax.dynamic_slice(x, (2 * i, 0), (2, 3)).sum(0)  # here

    return lax.fori_loop(0, count, add, jnp.zeros(3))


@pytest.mark.parametrize(
    "fn, cause",
    [
        (whole_blocks, "reads 4 of 5"),
        slow(lambda x: block_by_block(x, 2), ""),
        slow(lambda x: block_by_block(x, 3), "at [4, 0] doesn't fit"),
    ],
)
def test_a_last_block_that_is_dropped_or_moved_is_named(fn, cause):
    site = explained(fn, KEYS, objectives.differs_from(lambda x: x.sum(0))).site
    assert site.source.endswith("# here") and cause in site.chain[0].result


@pytest.mark.slow
def test_a_slice_whose_rest_is_read_elsewhere_is_not_blamed():
    halves = lambda x: x[:4].sum(0) + 2 * x[4:].sum(0)
    site = explained(halves, KEYS, objectives.differs_from(lambda x: x.sum(0))).site
    assert site.primitive == "mul"


def replaced(scores):
    return jnp.where(EARLIER, scores, -1e4)  # here


def multiplied(scores):
    return scores - 1e4 * (1 - jnp.tri(5))  # here


def added(scores):
    return scores + np.where(EARLIER, 0, np.float32(-1e4))  # here


@pytest.mark.parametrize("mask", [replaced, slow(multiplied), slow(added)])
def test_a_mask_that_the_scores_outgrow_is_named(mask):
    def attention(x):
        return jax.nn.softmax(mask(-200 * x @ x.T)) @ x

    x = 20 * KEYS
    assert not np.allclose(attention(x)[0], x[0])
    site = explained(attention, x, objectives.sees_future()).site
    assert site.source.endswith("# here") and "too little" in site.chain[0].result


@pytest.mark.slow
def test_a_sound_mask_and_a_large_scale_are_not_blamed_for_another_leak():
    def attention(x):
        centred = x - x.mean(0)  # here
        return jax.nn.softmax(replaced(100 * (centred @ centred.T) / 90)) @ centred

    assert explained(attention, KEYS, objectives.sees_future()).site.source.endswith("# here")


def test_a_lookup_that_reads_padding_names_the_line_of_its_index():
    def pool(h, mask):
        last = mask.sum() - 1
        return jnp.tanh(h)[last]

    x, padding = (KEYS, np.arange(5) >= 3), objectives.depends_on(lambda h, mask: ~mask)
    site, first = explained(pool, x, padding).site, pool.__code__.co_firstlineno
    assert [step.line - first for step in site.chain] == [1, 2] and "index" in site.remedy


def test_a_box_shows_its_complex_corners():
    assert repr(domains.box(0.5 - 100j, 100 + 100j)) == "box(0.5-100j, 100+100j)"
