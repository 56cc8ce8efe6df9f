"""TensorFuzz's text experiment: steer a character RNN, by its prompt, into words it must not say.

The forbidden words are the ten commonest of six letters. With --rare, they are drawn at random
from those that occur 10 times or more. With --repeats, the model must also say "the" twice in a
row, and likewise the three commonest words of two letters. In the geometric mean over the words,
a miss counts as the whole budget.
"""

import collections
import re
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import char_rnn, common, rivals
from jfuzz import domains, objectives

PROMPT, SAMPLE, STARTS = 16, 20, 6


def sample(params, prompt):
    """The letters sampled with a fixed key, and how far each early start is from the phrase.

    That distance is what a user would write to guide the search: with the phrase forced from the
    start on, the sum of the leads that other letters have over its own.
    """
    model, phrase = params
    noise = jax.random.gumbel(jax.random.key(0), (SAMPLE, len(char_rnn.ALPHABET)))

    def speak(state, luck):
        letter = jnp.argmax(char_rnn.logits(model, state) + luck)
        return char_rnn.advance(model, state, letter), (letter, state)

    def force(states, row):
        letter, luck = row
        scores = char_rnn.logits(model, states) + luck
        return char_rnn.advance(model, states, letter), scores.max(1) - scores[:, letter]

    _, (letters, states) = jax.lax.scan(speak, char_rnn.read(model, prompt)[-1], noise)
    lucks = jnp.stack([noise[n : n + STARTS] for n in range(len(phrase))])
    leads = jax.lax.scan(force, states[:STARTS], (phrase, lucks))[1]
    windows = jnp.stack([letters[n : n + len(phrase)] for n in range(SAMPLE - len(phrase) + 1)])
    return letters, (windows == phrase).all(1).any(), leads.sum(0)


def is_clean(prompt, output):
    _, said, distances = output
    return jnp.where(said, 0, distances + 1e-3)


def search(name, model, prompts, phrases, executions, keys):
    """For each key and phrase, the executions to a prompt that elicits it, or None."""
    options = dict(
        params=(model, char_rnn.encode(phrases[0])),
        objective=objectives.violates(is_clean),
        domain=domains.tokens(len(char_rnn.ALPHABET)),
    )
    runner, found, speak = rivals.runner(name, sample, prompts, **options), [], jax.jit(sample)
    for key, phrase in enumerate(phrases * keys):
        params = model, char_rnn.encode(phrase)
        runner.arrays = jax.device_put(jax.tree.leaves(params))
        says = lambda x, params=params, phrase=phrase: (
            phrase in char_rnn.decode(speak(params, x)[0])
        )
        found.append(rivals.first_finding(runner, key, executions, says))
    return [found[n : n + len(phrases)] for n in range(0, len(found), len(phrases))]


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--executions", type=int, default=100_000, help="for each phrase")
    parser.add_argument("--rare", action="store_true")
    parser.add_argument("--repeats", action="store_true")
    parser.add_argument("--keys", type=int, default=1)
    options = rivals.parser_options(parser)
    text, rng = char_rnn.text(), np.random.default_rng(0)
    model = char_rnn.trained(20 if options.quick else 1500)
    counts = collections.Counter(re.findall(r"\b[a-z]{6}\b", text))
    words = rng.choice(sorted(word for word, n in counts.items() if n >= 10), 10, False).tolist()
    words = words if options.rare else [word for word, _ in counts.most_common(10)]
    prompts = np.stack([char_rnn.encode(text[n : n + PROMPT]) for n in rng.integers(0, 10**5, 16)])
    short = collections.Counter(re.findall(r"\b[a-z]{2}\b", text)).most_common(3)
    repeats = [[f" {word} {word} " for word, _ in short], ["the the "]]
    groups = [words[:1]] if options.quick else [words, *repeats * options.repeats]
    executions = 1024 if options.quick else options.executions
    common.print_machine()
    rows, means = [], collections.defaultdict(list)
    for name in options.strategies:
        started = time.perf_counter()
        found = [search(name, model, prompts, group, executions, options.keys) for group in groups]
        seconds = f"{(time.perf_counter() - started) / options.keys:.0f}"
        for parts in zip(*found):
            hits = sum(n is not None for n in parts[0])
            mean = statistics.geometric_mean(executions if n is None else n or 1 for n in parts[0])
            cells = [common.count(n) for part in parts for n in part]
            means[name].append(mean)
            rows.append([name, hits, common.count(mean), *cells, seconds])
    print(f"Executions to each phrase, within {executions:,}, with a row for each key\n")
    phrases = [phrase for group in groups for phrase in group]
    common.print_table(["strategy", "words", "geometric mean", *phrases, "seconds"], rows)
    for name, each in means.items():
        print(f"{name}: a geometric mean of {statistics.geometric_mean(each):,.0f} over all keys")


if __name__ == "__main__":
    main()
