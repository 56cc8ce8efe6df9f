import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jfuzz
from jfuzz import domains, mutators, objectives, strategies
from jfuzz._core import examples

SEEDS = np.float32([[1, 2, 3], [2, 3, 4]])
PAIR = {"a": SEEDS, "b": SEEDS}


def total(x):
    return sum(jnp.sum(a) for a in jax.tree.leaves(x))


CASES = {
    "No seeds": dict(seeds=None),
    "is empty": dict(seeds=np.zeros((0, 3))),
    "different leading sizes": dict(seeds={"a": SEEDS, "b": SEEDS[:1]}),
    "no leading axis": dict(seeds=np.float32(1)),
    r"pass seeds\[None\]": dict(fn=lambda x: x @ np.ones((3, 2)), seeds=SEEDS[0]),
    "NaN in 1 of 2 rows": dict(seeds=[[1.0], [np.nan]]),
    "is infinite in seed 1": dict(seeds=[[1.0], [np.inf]]),
    "different lengths": dict(seeds=[[1.0], [1.0, 2.0]]),
    "overflows int32": dict(seeds=np.array([1, 2**40])),
    "overflows float32": dict(seeds=np.array([1, 1e300])),
    "Column 'name'": dict(seeds=pd.DataFrame({"x": [1.0], "name": ["a"]})),
    r"Seed 1 is outside the domain: x\[2\] is 4": dict(domain=domains.box(0, 3)),
    "whole number of steps": dict(domain=domains.box(0, 9, step=2)),
    "low = 5 is above high = 1": dict(domain=domains.box(5, 1)),
    "has no int32 value": dict(seeds=[1, 2], domain=domains.box(0.2, 0.8)),
    r"shape \(2,\), which doesn't fit": dict(domain=domains.box(np.zeros(2), 9)),
    "low has the structure": dict(seeds=PAIR, domain=domains.box({"a": 0}, 9)),
    "The domain has the structure": dict(seeds=PAIR, domain={"a": domains.fixed()}),
    "use domains.box": dict(domain=(0, 9)),
    "Nothing can move": dict(domain=domains.fixed()),
    "seeds that differ": dict(seeds=np.ones((2, 3))),
    "not negative": dict(domain=domains.ball(-1)),
    "jnp.where or lax.cond": dict(fn=lambda x: x if x[0] > 0 else -x),
    "jax.numpy for numpy": dict(fn=lambda x: np.sin(x)),
    "property or reference can't be traced": dict(
        objective=objectives.violates(lambda x, y: y > 0 and y < 9)
    ),
    "a tuple of them all": dict(fn=lambda a, b, c: a, seeds=(SEEDS, SEEDS)),
    "one example is a whole minibatch": dict(batched=True),
    "no float output": dict(fn=jnp.argmax),
    "the reference returns": dict(objective=objectives.differs_from(jnp.sin)),
    "no float leaf": dict(objective=objectives.non_finite_grad(wrt="params")),
    "not an objective": dict(objective=objectives.non_finite),
    "not a strategy": dict(strategy="guided"),
    "batch_size=1000000000000 needs": dict(batch_size=10**12, max_seconds=1),
    "corpus_size=1000000000000 needs": dict(strategy=strategies.tensorfuzz(corpus_size=10**12)),
    "max_executions must be": dict(max_executions=0),
    "max_seconds must be": dict(max_seconds=-1),
    "key must be": dict(key=0.5),
    "A mutator must return": dict(strategy=strategies.uniform(mutators=[lambda m: m.code.floats])),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_input_is_explained(message):
    options = {"fn": total, "seeds": SEEDS} | CASES[message]
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.run(options.pop("fn"), options.pop("seeds"), **options)


def test_parts_that_do_not_fit_are_refused():
    with pytest.raises(jfuzz.InputError, match="need guided"):
        strategies.tensorfuzz(mutators=[mutators.newton()])
    with pytest.raises(jfuzz.InputError, match="no option sigma"):
        strategies.tensorfuzz(sigma=1)


def test_wide_arrays_lists_and_tables_become_seeds():
    table = pd.DataFrame({"age": [30, 40], "dose": [0.5, 1.5]})
    seeds = examples.as_seeds({"t": table, "n": np.int64([1, 2]), "l": [[1, 2.5], [3, 4]]})
    assert {k: (a.dtype.name, a.tolist()) for k, a in seeds.items()} == {
        "t": ("float32", [[30, 0.5], [40, 1.5]]),
        "n": ("int32", [1, 2]),
        "l": ("float32", [[1, 2.5], [3, 4]]),
    }


def test_a_list_of_examples_is_told_how_to_stack():
    with pytest.raises(ValueError, match="stack them with"):
        jfuzz.run(lambda batch: batch["x"].sum(), [{"x": np.ones(3)}, {"x": np.ones(3)}])
