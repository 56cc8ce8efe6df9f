"""Fine-tunes a classifier on the failures found in its batches, and attacks it on unseen digits."""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import common, mnist, trainers
from jfuzz import domains, objectives, strategies, training

RADIUS, SEEN = 0.1, slice(4000)
DOMAIN = {"image": domains.ball(RADIUS, within=(-1, 1)), "label": domains.fixed()}


def logits(state, example):
    return state.apply_fn({"params": state.params}, example["image"])


def lead_of_label(example, scores):
    is_label = jnp.arange(10) == example["label"]
    return jnp.where(is_label, scores, 0).sum() - jnp.where(is_label, -jnp.inf, scores).max()


def leads(state, batch):
    return jax.vmap(lead_of_label)(batch, logits(state, batch))


@jax.jit
def attack(state, batch, steps):
    """Projected gradient descent (Madry et al., ICLR 2018), which shares no code with jfuzz."""
    low, high = (jnp.clip(batch["image"] + side * RADIUS, -1, 1) for side in (-1, 1))
    slope = jax.grad(lambda image: leads(state, batch | {"image": image}).sum())

    def descend(_, image):
        return jnp.clip(image - 2.5 * RADIUS / steps * jnp.sign(slope(image)), low, high)

    return batch | {"image": jax.lax.fori_loop(0, steps, descend, batch["image"])}


def main():
    quick = common.parser(__doc__).parse_args().quick
    common.print_machine()
    keys, first_steps, more_steps, executions = (1, 200, 5, 2e3) if quick else (2, 1000, 150, 3e4)
    trainer, rng = trainers.linen_mlp(), np.random.default_rng(0)
    unseen = dict(zip(("image", "label"), (a[SEEN.stop :] for a in mnist.digits())))
    options = {"objective": objectives.violates(lead_of_label), "domain": DOMAIN}
    options |= {"strategy": strategies.seed_noise()} if quick else {}
    monitor = training.Monitor(logits, batched=True, every=1, per_seed=1, batch_size=64, **options)

    def found(state, batch):
        monitor(state, batch)
        return training.with_failures(batch, monitor.result.failures)

    def noisy(state, batch):
        noise = rng.choice(np.float32([-RADIUS, RADIUS]), batch["image"].shape)
        return batch | {"image": np.clip(batch["image"] + noise, -1, 1)}

    tunings = {
        "before": None,
        "on the same batches": lambda state, batch: batch,
        "on random noise": noisy,
        "on found failures": found,
        "on PGD, 5 steps": lambda state, batch: attack(state, batch, 5),
    }
    judged = lambda state: state.replace(opt_state=None, step=None)
    runner = common.Runner(logits, unseen, params=judged(trainer.start(0)), per_seed=1, **options)

    def rates(state, key):
        runner.arrays = jax.tree.leaves(judged(state))
        result = runner.run(key, executions=executions)
        attacked = leads(state, attack(state, unseen, 40)) <= 0
        wrong = result.failed_at_start
        return wrong.mean(), (wrong | result.failed_seeds).mean(), (wrong | attacked).mean()

    def train(state, batches, change):
        for batch in batches:
            state, _ = trainer.update(state, change(state, batch))
        return state

    measured = {name: [] for name in tunings}
    for key in range(keys):
        data = trainer.batches(key, rows=SEEN)
        start = train(trainer.start(key), itertools.islice(data, first_steps), lambda _, b: b)
        batches = list(itertools.islice(data, more_steps))
        for name, change in tunings.items():
            measured[name].append(rates(train(start, batches, change) if change else start, key))
            print(f"key {key}, {name}: {np.round(measured[name][-1], 3)}", file=sys.stderr)

    cell = lambda shares: f"{shares.mean():.1%} ({shares.min():.1%} to {shares.max():.1%})"
    rows = [(name, *map(cell, np.transpose(shares))) for name, shares in measured.items()]
    print(f"Share of 1,000 unseen digits that are misclassified, over {keys} keys:\n")
    header = ["fine-tuned", "as given", f"within {RADIUS}, by jfuzz", f"within {RADIUS}, by PGD"]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
