"""What a default `training.Monitor` adds to Linen and NNX training, and that it alters nothing."""

import itertools
import time

import jax
import numpy as np

from benchmarks import common, trainers
from jfuzz import strategies
from jfuzz._core.types import is_key
from jfuzz.training import Monitor

BLOCK = 50  # The two runs take turns of this many steps, so that drift hits both alike.


def as_bytes(tree):
    leaves = jax.tree.leaves(tree)
    return [np.asarray(jax.random.key_data(a) if is_key(a) else a).tobytes() for a in leaves]


def measure(trainer, compiled, least_rounds, least_seconds, **options):
    monitor, rounds = Monitor(trainer.loss, **trainer.options, **options), []

    def train(state, batches, watch):
        started = time.perf_counter()
        for batch in batches:
            if watch and (metrics := monitor(trainer.model_of(state), batch)):
                rounds.append(metrics["jfuzz/seconds"])
            state, _ = trainer.update(state, batch)
        return jax.block_until_ready(state), time.perf_counter() - started

    data = trainer.batches(0)
    warm_up = list(itertools.islice(data, 3))
    plain, _ = train(trainer.start(0), warm_up, False)
    watched, _ = train(trainer.start(0), warm_up, True)
    first, before = rounds.pop(0), len(compiled)
    steps = without = with_monitor = 0
    while True:
        paused, known = time.perf_counter(), len(rounds)
        batches = list(itertools.islice(data, BLOCK))
        plain, seconds = train(plain, batches, False)
        monitor._pace.paid_at += time.perf_counter() - paused  # Or it would count the other run.
        watched, more = train(watched, batches, True)
        steps, without, with_monitor = steps + BLOCK, without + seconds, with_monitor + more
        if len(rounds) > known and len(rounds) >= least_rounds and without >= least_seconds:
            break
    return (
        f"{1e3 * without / steps:.2f}",
        f"{steps / len(rounds):,.0f}",
        f"{np.mean(rounds):.3f}",
        f"{with_monitor / without - 1:+.1%}",
        f"{first:.1f}",
        len(compiled) - before,
        "yes" if as_bytes(plain) == as_bytes(watched) else "NO",
    )


def main():
    quick = common.parser(__doc__).parse_args().quick
    common.print_machine()
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: event.endswith("backend_compile_duration") and compiled.append(1)
    )
    runs = {
        "Linen MLP, by row": trainers.linen_mlp,
        "Linen CNN, by minibatch": trainers.linen_cnn,
        "NNX transformer, by minibatch": trainers.nnx_transformer,
    }
    if quick:
        options = {"strategy": strategies.seed_noise(), "steps": 2}
        rows = [("Linen MLP", *measure(trainers.linen_mlp(), compiled, 1, 0, **options))]
    else:
        rows = [(name, *measure(make(), compiled, 2, 8)) for name, make in runs.items()]
    header = ["run", "ms a step", "steps between rounds", "s a round", "added time"]
    common.print_table([*header, "first round, s", "later compilations", "bit-identical"], rows)


if __name__ == "__main__":
    main()
