"""How often SmolLM2's next token of code changes when variables are only renamed.

Each snippet ends where an operator, a keyword or a method comes next, and no name. A variable may
get any of some everyday names, and no two get the same. The model runs in PyTorch.
With --quick, random scores from the snippet's characters stand in for it.
"""

import functools
import re

import numpy as np

from benchmarks import common
from benchmarks.host import edits
from jfuzz import domains, objectives

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SNIPPETS = (  # The variables are marked.
    "def add_up($values):\n    $total = 0\n    for $value in $values:\n        $total",
    "def factorial($n):\n    $product = 1\n    for $i in range(1, $n + 1):\n        $product",
    "def squares($nums):\n    $result = []\n    for $num in $nums:\n        $result.",
    "def is_even($number):\n    $rest = $number % 2\n    return $rest",
    "def load($path):\n    with open($path) as $file:\n        $text = $file.",
    "def mean($values):\n    $total = sum($values)\n    $count = len($values)\n    return $total",
    "def unique($items):\n    $seen = set()\n    for $item in $items:\n        $seen.",
    "def largest($nums):\n    $best = $nums[0]\n    for $num in $nums:\n        if $num",
)
NAMES = """
    a b c x y z k m p q s t u v w obj tmp data arr acc out res val var elem entry node cur aux
    buf seq lst src dst arg ret foo bar baz thing stuff first other left right key row col
""".split()
CHOICES = 16  # Besides its own name. Each of up to three variables has names to itself.


def variables(snippet):
    return list(dict.fromkeys(re.findall(r"\$(\w+)", snippet)))


def renamed(snippet, choices):
    own = enumerate(zip(variables(snippet), choices))
    names = {old: [old, *NAMES[n::3]][choice] for n, (old, choice) in own}
    return re.sub(r"\$(\w+)", lambda found: names[found[1]], snippet)


@functools.cache
def loaded():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32").requires_grad_(False)
    return AutoTokenizer.from_pretrained(NAME, padding_side="left"), model


def smollm(texts):
    tokenizer, model = loaded()
    given = tokenizer(texts, return_tensors="pt", padding=True)
    places = (given["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return model(**given, position_ids=places, logits_to_keep=1).logits[:, 0].numpy()


def toy(texts):
    return np.stack([np.random.default_rng(list(text.encode())).random(4) for text in texts])


def task(snippet, predict, spell):
    places = len(variables(snippet))

    def describe(choices):
        texts = renamed(snippet, [0] * places), renamed(snippet, choices)
        was, now = (int(predict([text]).argmax()) for text in texts)
        assert was != now
        return f"{texts[1]!r} goes on with {spell(now)!r}, and did with {spell(was)!r}"

    fn = lambda rows: predict([renamed(snippet, row) for row in rows])
    return edits.Task(fn, places, domains.box(0, CHOICES), objectives.label_changes(), describe)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--executions", type=int, default=24, help="for each snippet")
    parser.add_argument("--keys", type=int, default=1)
    options = parser.parse_args()
    common.print_machine()
    if options.quick:
        tasks = [task(SNIPPETS[0], toy, str)]
    else:
        tasks = [task(snippet, smollm, loaded()[0].decode) for snippet in SNIPPETS]
    edits.compare(tasks, options.executions, options.keys)


if __name__ == "__main__":
    main()
