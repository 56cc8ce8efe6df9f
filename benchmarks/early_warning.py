"""How many steps before a training run goes NaN a `training.Monitor` names the line at fault."""

import itertools

import jax
import numpy as np

from benchmarks import common, mnist, trainers
from jfuzz import domains, strategies
from jfuzz.training import Monitor

EVERY, MOST_STEPS, RATE = 50, 50_000, 3e-3
ANY_IMAGE, NEARBY = domains.box(-1, 1), domains.ball(0.1, within=(-1, 1))
SEARCHES = {
    "guided, any image": (strategies.guided, ANY_IMAGE),
    "uniform, any image": (strategies.uniform, ANY_IMAGE),
    "guided, within 0.1": (strategies.guided, NEARBY),
    "uniform, within 0.1": (strategies.uniform, NEARBY),
}


def monitor_of(trainer, strategy, images):
    domain = {"image": images, "label": domains.fixed()}
    return Monitor(trainer.loss, batched=True, domain=domain, strategy=strategy(), every=EVERY)


def watch(trainer, monitors, key, steps):
    """Trains up to the first loss that isn't finite. Returns its step, state and batch."""
    state = trainer.start(key)
    for monitor in monitors:
        monitor.sightings.clear()
    for step, batch in enumerate(itertools.islice(trainer.batches(key), steps)):
        for monitor in monitors:
            if not monitor.sightings:
                monitor(state, batch, key * MOST_STEPS + step)  # Other random numbers for each key.
        updated, loss = trainer.update(state, batch)
        if not np.isfinite(loss):
            return step, state, batch
        state = updated
    return None, state, batch


def main():
    quick = common.parser(__doc__).parse_args().quick
    common.print_machine()
    naive = trainers.linen_mlp(jax.vmap(mnist.naive_loss), 0.02 if quick else RATE)
    searches = dict([*SEARCHES.items()][1:2]) if quick else SEARCHES
    monitors = [monitor_of(naive, *search) for search in searches.values()]
    stable = trainers.linen_mlp(rate=RATE)
    control, rows = monitor_of(stable, strategies.guided, ANY_IMAGE), []
    for key in range(1 if quick else 5):
        died, state, batch = watch(naive, monitors, key, MOST_STEPS)
        firsts = [monitor.sightings[0] if monitor.sightings else None for monitor in monitors]
        leads = [first and died - first.step % MOST_STEPS for first in firsts]
        monitors[0](state, batch, 10 * MOST_STEPS)
        real = next(f.site for f in monitors[0].result.findings if f.execution == 0)
        named = {(first.finding.site.file, first.finding.site.line) for first in firsts if first}
        if not quick:
            watch(stable, [control], key, died)
        same = "yes" if named == {(real.file, real.line)} else "no"
        rows.append((key, died, *map(common.count, leads), same, len(control.sightings)))
    print(f"Steps by which the line is named ahead of the NaN, with a round every {EVERY} steps:\n")
    header = ["key", "NaN at step", *searches, "the real NaN's line", "findings, stable loss"]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
