"""Results built by hand, for tests in which the search is not the point."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Operation, Site
from jfuzz._frontends.target import Target
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Approach, Failures, Finding, Lineage, Result

SITE = Site(
    "exp",
    "model.py",
    12,
    module_path="head/softmax",
    source="e = jnp.exp(logits)",
    iteration=(3,),
    chain=(
        Operation("exp", "model.py", 12, False, ("88.9",), "inf"),
        Operation("div", "model.py", 13, False, ("inf", "inf"), "nan"),
    ),
    remedy="Subtract the maximum first, or use jax.nn.softmax.",
)


def finding(x=None, seed=None, **fields):
    if x is None:
        x, seed = jnp.array([1.0, 88.9, 3.0]), jnp.array([1.0, 2.0, 3.0])
    defaults = dict(seed_index=1, output=jnp.float32(np.nan), objective="non_finite", execution=512)
    return Finding(input=x, seed=x if seed is None else seed, **{**defaults, **fields})


def finding_of(fn, objective, x, seed=None, *, params=None, batched=False, **fields):
    """A finding as a run on `fn` would record it."""
    recipe = Recipe.of(Target.of(fn, params, batched), objective)
    return finding(x, seed, objective=objective.name, recipe=recipe, **fields)


def stack(examples):
    def rows(*leaves):
        return (jnp if isinstance(leaves[0], jax.Array) else np).stack(leaves)

    return jax.tree.map(rows, *examples) if examples else np.zeros((0, 3), np.float32)


def result(*findings, **fields):
    seed_index = np.array([f.seed_index for f in findings], np.int32)
    made = Result(
        findings=list(findings),
        failures=Failures(
            stack([f.input for f in findings]), seed_index, np.zeros(len(findings), bool)
        ),
        failed_seeds=np.isin(np.arange(4), seed_index),
        failed_at_start=np.zeros(4, bool),
        executions=20_480,
        seconds=1.25,
        compile_seconds=3.5,
        warnings=[],
        unconfirmed=0,
        stop_reason="max_executions",
        function="loss",
        objectives=tuple(dict.fromkeys(f.objective for f in findings)) or ("non_finite",),
        domain="box(-100, 100)",
        strategy="guided",
        seeds_of_failures=stack([f.seed for f in findings]),
    )
    return dataclasses.replace(made, **fields)


def full_result():
    """One with every optional part filled in."""
    corpus = Lineage(
        coverage=np.array([[0, 0], [1, 0], [1, 2], [4, 3]], np.float32),
        number=np.arange(4, dtype=np.int32),
        parent=np.array([-1, -1, 1, 2], np.int32),
        seed_index=np.array([0, 1, 1, 1], np.int32),
        execution=np.array([0, 0, 256, 768], np.int32),
    )
    near_log = Site("log", "model.py", 14, source="return -jnp.log(p)")
    approach = Approach(
        "log reaches 0", near_log, np.array([256, 512, 4096]), np.array([8.0, 2.0, 0.25])
    )
    recipe = Recipe("model:loss", factory="non_finite")
    return result(
        finding(site=SITE, changed_before_shrinking=3, recipe=recipe),
        corpus=corpus,
        corpus_size=4,
        approaches=(approach,),
        warnings=["mixed_scales: The features differ in scale. Use per_element=True."],
    )
