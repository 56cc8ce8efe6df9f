"""Guidance through an embedding: the slope at the looked-up row, and unusual rows."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfuzz
from jfuzz import domains, objectives

slow = pytest.mark.slow
VOCAB, LENGTH = 40, 6
RNG = np.random.default_rng(0)
TABLE = np.float32(RNG.normal(size=(VOCAB, 4)))
WEIGHTS = np.float32(RNG.normal(size=(LENGTH, 4)))
TEXT = np.int32([[3, 14, 15, 9, 26, 5]])


def by_scan(table, ids):
    return lax.scan(lambda _, token: (None, table[token]), None, ids)[1]


def by_buffer(table, ids):
    def step(carry):
        n, ids, rows = carry
        return n + 1, jnp.roll(ids, -1), rows.at[n].set(table[ids[0]])

    return lax.while_loop(lambda carry: carry[0] < LENGTH, step, (0, ids, 0 * WEIGHTS))[2]


def by_flax(table, ids):
    embed = nn.Embed(VOCAB, 4, dtype=jnp.bfloat16)
    return embed.apply({"params": {"embedding": table}}, ids[None])[0]


LOOKUPS = [
    pytest.param(lambda table, ids: table[ids], id="index"),
    pytest.param(by_scan, id="scan", marks=slow),
    pytest.param(by_buffer, id="while", marks=slow),
    pytest.param(by_flax, id="flax", marks=slow),
    pytest.param(lambda t, ids: jax.nn.one_hot(ids, VOCAB) @ t, id="one_hot", marks=slow),
    pytest.param(lambda t, ids: t.T[:, ids[::-1].clip(0, VOCAB)].T[::-1], id="columns", marks=slow),
]


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_the_one_best_text_of_billions_is_found_at_once(lookup):
    scores = WEIGHTS @ TABLE.T
    second, best = np.sort(scores)[:, -2:].T
    limit = best.sum() - (best - second).min() / 2
    result = jfuzz.run(
        lambda table, ids: jnp.sum(lookup(table, ids) * WEIGHTS),
        TEXT,
        params=TABLE,
        objective=objectives.violates(lambda ids, y: limit - y),
        domain=domains.tokens(VOCAB),
        max_findings=1,
        max_executions=1024,
    )
    assert result.findings[0].input.tolist() == scores.argmax(1).tolist()


def normalised(table, ids):
    rows = table[ids]
    return ((rows - rows.mean(1, keepdims=True)) / jnp.ptp(rows, 1, keepdims=True))[:, 0]


@pytest.mark.parametrize("row", [0.3, pytest.param(np.inf, marks=slow)])
def test_one_unusual_row_of_a_large_table_is_tried(row):
    table = RNG.standard_normal((200_000, 4), np.float32)
    table[165_432] = row
    options = dict(domain=domains.tokens(len(table), pad=0), max_executions=512, max_findings=1)
    assert 165_432 in jfuzz.run(normalised, TEXT, params=table, **options).findings[0].input


@slow
def test_a_fuzzer_looks_at_the_table_again_when_it_is_refreshed():
    table = RNG.standard_normal((100_000, 4), np.float32)
    fuzzer = jfuzz.Fuzzer(normalised, domain=domains.tokens(len(table), pad=0, max_changes=2))
    state = fuzzer.init(0, TEXT, table)
    table = jnp.asarray(table).at[54_321].set(0)
    state = fuzzer.refresh(state, table)
    for _ in range(8):
        state, _ = fuzzer.step(state, table)
    assert 54_321 in fuzzer.result(state, table).findings[0].input


@slow
def test_a_resumed_text_search_goes_on_as_if_it_had_not_stopped(tmp_path):
    def run(**options):
        return jfuzz.run(
            lambda ids: jnp.sum(jnp.asarray(TABLE)[ids] * WEIGHTS),
            TEXT,
            objective=objectives.violates(
                lambda ids, y: 0.99 * (WEIGHTS @ TABLE.T).max(1).sum() - y
            ),
            domain=domains.tokens(VOCAB),
            max_findings=1,
            **options,
        ).findings

    assert not run(max_executions=128, save_to=tmp_path / "run")
    assert run(resume=tmp_path / "run")[0].execution == run()[0].execution
