"""How often two typos make T5-small drop or change a number or a name, by jfuzz and at random.

The model translates English to German, greedily, in PyTorch. The number and the name are never
edited. The margin is the least lead of their tokens over the runner-up, as they are decoded.
With --quick, a toy that skips the word after a comma stands in for the model.
"""

import functools
import re

import numpy as np

from benchmarks import common
from benchmarks.host import edits
from jfuzz import domains, objectives

NAME = "google-t5/t5-small"
SENTENCES = (  # The words that must survive are marked.
    "Yesterday *Kowalski paid *347 euros for the old piano.",
    "The train with *Okafor leaves from platform *26 tonight.",
    "According to *Lindqvist the factory employs *580 people.",
    "Doctor *Haddad gave the patient *75 milligrams every morning.",
    "We sent *Moreau a list of *43 open questions.",
    "The jury awarded *Tanaka exactly *92 points in the final.",
    "Last year *Petrova planted *164 trees along the river.",
    "Please tell *Brennan that room *318 is free again.",
    "The police stopped *Alvarez about *67 kilometres from the border.",
    "Professor *Nguyen has written *39 books on modern history.",
    "Our neighbour *Rossi owns *251 sheep and a small farm.",
    "The bank told *Jensen to wait another *84 days.",
)
MOST_EDITS, MOST_TOKENS, LETTERS = 2, 40, 4
EDITS = (
    lambda word: word,
    str.upper,
    str.title,
    lambda word: f"{word},",
    *(lambda w, n=n: w[:n] + w[n + 1 :] for n in range(LETTERS)),
    *(lambda w, n=n: w[: n + 1] + w[n:] for n in range(LETTERS)),
    *(lambda w, n=n: w[:n] + w[n : n + 2][::-1] + w[n + 2 :] for n in range(LETTERS)),
)


def edited(sentence, choices):
    left = iter(choices)
    words = sentence.removesuffix(".").split()
    return " ".join(w[1:] if w[0] == "*" else EDITS[next(left)](w) for w in words) + "."


def span_of(kept, text):
    """A number must stand whole. A name may take an ending."""
    found = re.search(rf"(?<!\d){kept}(?!\d)", text)
    return found and found.span()


def margin(kept, pieces, leads):
    if not (span := span_of(kept, "".join(pieces))):
        return 0.0
    ends = np.cumsum([len(piece) for piece in pieces])
    is_own = (ends > span[0]) & (ends - [len(piece) for piece in pieces] < span[1])
    return leads[is_own].min() + 1e-3


@functools.cache
def loaded():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)


def t5(texts):
    """For each text, the pieces of its translation, and the lead of each."""
    tokenizer, model = loaded()
    prompts = [f"translate English to German: {text}" for text in texts]
    options = {"max_new_tokens": MOST_TOKENS, "output_logits": True}
    given = tokenizer(prompts, return_tensors="pt", padding=True)
    made = model.generate(**given, **options, return_dict_in_generate=True)
    best = np.stack([logits.topk(2).values.numpy() for logits in made.logits], 1)
    for ids, two in zip(made.sequences[:, 1:].tolist(), best):
        pieces = [piece.replace("▁", " ") for piece in tokenizer.convert_ids_to_tokens(ids)]
        yield [re.sub("<pad>|</s>", "", piece) for piece in pieces], two[:, 0] - two[:, 1]


def toy(texts):
    for text in texts:
        pieces = re.findall(r"\S+ ?", re.sub(r", \S+", "", text))
        yield pieces, np.ones(len(pieces))


def task(sentence, translate):
    kept = re.findall(r"\*(\w+)", sentence)

    def margins(rows):
        translations = translate([edited(sentence, row) for row in rows])
        return np.array([[margin(word, *one) for word in kept] for one in translations])

    def describe(choices):
        ((pieces, _),) = translate([text := edited(sentence, choices)])
        assert not all(span_of(word, "".join(pieces)) for word in kept)
        return f"{text} -> {''.join(pieces).strip()}"

    domain = domains.tokens(len(EDITS), max_changes=MOST_EDITS)
    places = len(sentence.split()) - len(kept)
    return edits.Task(margins, places, domain, objectives.violates(lambda x, y: y), describe)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--executions", type=int, default=120, help="for each sentence")
    parser.add_argument("--keys", type=int, default=1)
    options = parser.parse_args()
    common.print_machine()
    tasks = [task(SENTENCES[0], toy)] if options.quick else [task(s, t5) for s in SENTENCES]
    edits.compare(tasks, options.executions, options.keys)


if __name__ == "__main__":
    main()
