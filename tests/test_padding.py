"""Padding that moves, and leaves that follow from the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mutating import mutants

import jfuzz
from jfuzz import domains, objectives

PAD, START, END = 9, 1, 2
TEXTS = np.int32([[START, 5, 6, 7, END, PAD, PAD, PAD], [START, 4, END, 3, 8, 0, END, PAD]])


def texts_of(rows):
    """Each row's tokens and where they start. They must be in one piece."""
    places = [np.flatnonzero(row != PAD) for row in rows]
    assert all((np.diff(at) == 1).all() for at in places)
    return [row[at].tolist() for row, at in zip(rows, places)], [at[:1].sum() for at in places]


@pytest.mark.parametrize("side", ["any", "right", pytest.param("left", marks=pytest.mark.slow)])
def test_every_length_and_side_is_reached_and_no_other(side):
    seeds = TEXTS[:, ::-1] if side == "left" else TEXTS
    found, _ = mutants(domains.tokens(12, pad=PAD, pad_side=side, min_length=2), seeds)
    texts, starts = texts_of(found)
    left, right = ({(n, start(n)) for n in range(2, 9)} for start in (lambda n: 8 - n, lambda n: 0))
    assert set(zip(map(len, texts), starts)) == {"left": left, "right": right}.get(
        side, left | right
    )
    assert set(found.ravel()) == set(range(12))


def test_kept_tokens_stay_with_the_text():
    found, seeds = mutants(domains.tokens(12, pad=PAD, keep=(START, END, PAD)), np.uint8(TEXTS))
    texts, _ = texts_of(found)
    for text, seed in zip(texts, seeds):
        kept = {n: token for n, token in enumerate(text) if token in (START, END)}
        assert kept == {0: START, len(text) - 1: END} | ({2: END} if seed[2] == END else {})
    assert {len(text) for text in texts} == set(range(2, 9))


@pytest.mark.slow
def test_added_and_removed_tokens_count_as_changes_over_a_whole_batch():
    found, seeds = mutants(domains.tokens(12, pad=PAD, max_changes=3), TEXTS[None])
    pairs = zip(*(texts_of(rows.reshape(-1, 8))[0] for rows in (found, seeds)))
    changes = [abs(len(a) - len(b)) + sum(map(int.__ne__, a, b)) for a, b in pairs]
    assert set(np.reshape(changes, (-1, 2)).sum(1)) == {0, 1, 2, 3}


def test_a_text_may_be_empty_or_padded_on_both_sides():
    seeds = np.int32([[PAD, 3, 4, PAD, PAD], [PAD] * 5])
    found, _ = mutants(domains.tokens(8, pad=PAD, min_length=0), seeds)
    texts, starts = texts_of(found)
    assert {(0, 0), (3, 1), (3, 2), (5, 0)} <= set(zip(map(len, texts), starts))


MASKED = {
    "ids": domains.tokens(12, pad=PAD),
    "mask": domains.derived(lambda x: x["ids"] != PAD),
    "last": domains.derived(lambda x: x["mask"].sum() - 1),
}


def with_mask(ids):
    return {"ids": ids, "mask": np.int32(ids != PAD), "last": np.int32((ids != PAD).sum(-1) - 1)}


@pytest.mark.slow
def test_left_padding_breaks_a_model_that_reads_its_last_token_by_count(tmp_path):
    table = np.float32(np.random.default_rng(0).normal(size=(12, 4)))

    def last_vector(x):
        vector = (jnp.asarray(table)[x["ids"]] * x["mask"][:, None])[x["last"]]
        return vector / jnp.linalg.norm(vector)

    options = dict(domain=MASKED, max_findings=1, save_to=tmp_path / "run")
    x = jax.device_get(jfuzz.run(last_vector, with_mask(TEXTS), **options).findings[0].input)
    jax.tree.map(np.testing.assert_array_equal, x, with_mask(x["ids"]))
    assert x["ids"][0] == PAD and x["ids"][-1] != PAD
    assert jfuzz.replay(last_vector, jfuzz.load(tmp_path / "run")).findings


@pytest.mark.slow
def test_the_gradient_passes_through_a_derived_leaf():
    point = np.linspace(-1, 1, 16, dtype=np.float32)
    domain = domains.box(-2, 2), domains.derived(lambda x: ((x[0] - point) ** 2).sum())
    seeds = domains.sample(domain, (jnp.zeros(16), jnp.zeros(())), 4)
    options = dict(objective=objectives.non_finite(), domain=domain)
    proof = jfuzz.verify(lambda x: jnp.log(x[1] - 0.01), seeds, **options)
    assert proof.status == "refuted" and abs(proof.findings[0].input[0] - point).max() <= 0.1


def derived_mask(fn):
    return {**MASKED, "mask": domains.derived(fn)}


BAD = [
    ("inside its text", lambda: domains.tokens(12, pad=END), TEXTS),
    ("padded on the right", lambda: domains.tokens(12, pad=PAD, pad_side="left"), TEXTS),
    ("fewer than min_length=6", lambda: domains.tokens(12, pad=PAD, min_length=6), TEXTS),
    ("no room", lambda: domains.tokens(12, pad=PAD, min_length=9), TEXTS),
    ("pad_side must be", lambda: domains.tokens(12, pad=PAD, pad_side="both"), TEXTS),
    ("need pad=", lambda: domains.tokens(12, min_length=2), TEXTS),
    ("one token id", lambda: domains.tokens(12, pad="<pad>"), TEXTS),
    ("can't hold the token id -1", lambda: domains.tokens(12, pad=-1), np.uint8(TEXTS)),
    ("but derived.. gives", lambda: derived_mask(lambda x: x["ids"] > 3), with_mask(TEXTS)),
    ("raised KeyError", lambda: derived_mask(lambda x: x["tokens"]), with_mask(TEXTS)),
    ("the shape .8., not", lambda: derived_mask(lambda x: x["ids"][1:]), with_mask(TEXTS)),
    ("reads itself", lambda: derived_mask(lambda x: x["ids"] > x["last"]), with_mask(TEXTS)),
]


@pytest.mark.parametrize("message, make, seeds", BAD)
def test_bad_input(message, make, seeds):
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.run(lambda x: jax.tree.map(jnp.float32, x), seeds, domain=make())
