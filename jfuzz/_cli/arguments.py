"""The subcommands and their flags."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence

import jfuzz
from jfuzz._results.health import UNCHECKED
from jfuzz.domains._arrays import Size

STRATEGIES = ("guided", "tensorfuzz", "deephunter", "uniform", "seed_noise", "random_walk")
NAMED_DOMAINS = (
    "simplex",
    "sphere",
    "rotations",
    "increasing",
    "positive_definite",
    "image_transforms",
    "keys",
)
NAME = "MODULE:NAME"
_EXIT_CODES = (
    "Exit codes: 0 passed or proved, 1 findings, 2 bad usage or input, 3 an unexpected error, "
    "4 inconclusive, 130 interrupted before any finding."
)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="jfuzz", description="Finds inputs that break a JAX function.", epilog=_EXIT_CODES
    )
    parser.add_argument("--version", action="version", version=f"jfuzz {jfuzz.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)

    run = command("run", "Fuzz a function.")
    _function(run)
    for add in (_seeds, _objectives, _domain, _params_domain, _search, _output):
        add(run)

    explain = command("explain", "Say why a function fails on one example.")
    _function(explain)
    for add in (_example, _objectives, _output):
        add(explain)

    show = command("show", "Print the report of a saved campaign.")
    show.add_argument("campaign", metavar="DIR", help="the directory given to --save-to")
    _output(show)

    replay = command("replay", "Check whether a saved campaign's inputs still fail.")
    _function(replay)
    replay.add_argument("campaign", metavar="DIR", help="the directory given to --save-to")
    replay.add_argument("--like", metavar=NAME, help="an example, to restore custom pytree nodes")
    _objectives(replay)
    _output(replay)

    verify = command("verify", "Decide a VNN-LIB property of an ONNX model.")
    verify.add_argument("model", metavar="MODEL.onnx", help="which may be gzipped")
    verify.add_argument("property", metavar="PROPERTY.vnnlib", help="which may be gzipped")
    verify.add_argument("--timeout", type=float, default=120, metavar="S", help="default: 120")

    _compiler(command("compiler", "Test JAX itself on generated programs."))
    command("demo", "Train a small classifier and find a NaN in its loss.")
    # Before Python 3.14, argparse takes -1e3 for a flag. With a space in front, it is a value.
    is_number = re.compile(r"-(inf|[\d.]+e[-+]?\d+|\d+\.)", re.IGNORECASE).fullmatch
    return parser.parse_args([f" {word}" if is_number(word) else word for word in argv])


def count(text: str) -> int:
    """A whole number, which may be written as 1e6."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def shape(text: str) -> tuple[int | Size, ...]:
    """Axes parted by commas. `low:high` varies, and a `name=` before it lets `name` repeat it."""
    named: dict[str, Size] = {}
    axes: list[int | Size] = []
    for word in filter(None, text.replace(" ", "").split(",")):
        name, _, ends = word.rpartition("=")
        if ":" in ends:
            low, high = map(count, ends.split(":"))
            named[name] = jfuzz.domains.size(low, high)
        axes.append(named[name] if ":" in ends else named.get(word) or count(word))
    return tuple(axes)


def _function(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "function",
        metavar=NAME,
        help="the function, as model:loss, path/m.py:loss or m.onnx",
    )
    parser.add_argument(
        "--params", metavar=NAME, help="call fn(params, x); 'model:load()' calls load to get them"
    )
    parser.add_argument("--batched", action="store_true", help="it takes a batch of rows")


def _seeds(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("seeds").add_argument
    flag("--seeds", metavar="FILE", help=".npy, .npz or .csv, one example per row")
    flag(
        "--shape", type=shape, metavar="AXES",
        help="of one example, as 16,4, or 1:64,4 for an axis that varies; it needs no --seeds",
    )  # fmt: skip
    _reading(flag)


def _example(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the example, which may hold NaN")
    one_of = group.add_mutually_exclusive_group(required=True).add_argument
    one_of("--input", metavar="FILE", help=".npy, .npz or .csv, all of it one example")
    one_of("--seeds", metavar="FILE", help="one example per row, of which the first is taken")
    group.add_argument("--row", type=count, metavar="N", help="take this row, counting from 0")
    _reading(group.add_argument)


def _reading(flag: Callable[..., object]) -> None:
    flag("--dtype", help="convert the file, say to int32; a CSV is read as floats")
    flag(
        "--drop", action="append", default=[], metavar="COLUMN",
        help="leave out a CSV column (name, or number from 1) or an .npz array; repeatable",
    )  # fmt: skip
    flag("--decimal", choices=(".", ","), metavar="MARK", help="a CSV's decimal mark, . or ,")
    flag("--header", action=argparse.BooleanOptionalAction, help="whether a CSV names its columns")
    flag("--delimiter", metavar="MARK", help="what parts a CSV's cells: a character, tab or none")
    flag("--encoding", metavar="NAME", help="a CSV's encoding, such as cp1251")


def _objectives(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("what counts as a failure (each is repeatable)").add_argument
    flag(
        "--objective", action="append", default=[], metavar="NAME",
        help="non_finite (the default), non_finite_grad, wrong_gradient, vanishing_gradient, "
        f"runtime_error, label_changes, output_changes, or {NAME} of your own",
    )  # fmt: skip
    flag("--violates", action="append", default=[], metavar=NAME, help="a property prop(x, y)")
    for name, what in (("--differs-from", "outputs"), ("--label-differs-from", "class")):
        flag(
            name, action="append", default=[], metavar="REFERENCE",
            help=f"compare the {what} with {NAME}, or with a copy in float16, bfloat16 or float64",
        )  # fmt: skip
    flag(
        "--max-iterations", action="append", default=[], type=count, metavar="N",
        help="the most while_loop iterations that one input may take",
    )  # fmt: skip
    flag("--atol", type=float, help="absolute tolerance of --differs-from")
    flag("--rtol", type=float, help="relative tolerance of --differs-from")


def _domain(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which inputs are valid (default: the range of the seeds)")
    flag, one_of = group.add_argument, group.add_mutually_exclusive_group().add_argument
    flag("--box", nargs=2, type=float, metavar=("LOW", "HIGH"), help="bounds for every element")
    flag("--per-element", action="store_true", help="each element's own range in the seeds")
    one_of("--ball", type=float, metavar="RADIUS", help="near a seed, and inside any bounds given")
    one_of("--relative", type=float, metavar="FRACTION", help="seed * (1 + n), |n| <= FRACTION")
    flag("--norm", choices=("inf", "2"), help="of --ball (default: inf)")
    flag("--step", type=float, help="only whole steps")
    flag("--tokens", type=count, metavar="VOCAB_SIZE", help="the seeds are token ids")
    flag("--keep", nargs="+", type=int, metavar="ID", help="special tokens, which stay in place")
    flag("--pad", type=int, metavar="ID", help="the id of padding, which then moves")
    flag("--pad-side", choices=("left", "right", "any"), help="where padding may go")
    flag("--min-length", type=int, metavar="N", help="the fewest tokens of a padded text")
    flag("--max-changes", type=count, metavar="N", help="the most tokens that may differ")
    flag("--domain", metavar="NAME", help=f"{', '.join(NAMED_DOMAINS)}, or {NAME} of your own")


def _params_domain(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how the params move (default: not at all)")
    one_of = group.add_mutually_exclusive_group().add_argument
    one_of("--params-ball", type=float, metavar="RADIUS", help="each weight by at most RADIUS")
    one_of("--params-relative", type=float, metavar="FRACTION", help="each by a share of its size")
    one_of("--params-domain", metavar=NAME, help="in a domain made in Python")


def _search(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("search").add_argument
    flag("--strategy", choices=STRATEGIES, help="default: guided")
    flag("--max-executions", type=count, metavar="N")
    flag("--max-seconds", type=float, metavar="S")
    flag("--max-findings", type=count, metavar="N")
    flag("--per-seed", type=count, metavar="K", help="collect K failing examples from each seed")
    flag("--batch-size", type=count, metavar="N")
    flag("--key", type=int, default=0, help="the random seed (default: 0)")
    flag("--save-to", metavar="DIR", help="save the campaign as it runs, in a new directory")
    flag("--resume", metavar="DIR", help="go on with a saved campaign")
    flag("--progress", action=argparse.BooleanOptionalAction, help="default: in a terminal")


def _output(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("output").add_argument
    flag("--json", action="store_true", help="print JSON in place of the report")
    flag("--html", metavar="FILE", help="also write the report as one self-contained page")
    flag(
        "--allow", action="append", default=[], choices=sorted(UNCHECKED), metavar="WARNING",
        help="exit with 0 although this warning makes the result inconclusive; repeatable",
    )  # fmt: skip


def _compiler(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--programs", type=count, default=100, metavar="N", help="default: 100")
    flag("--first", type=count, default=0, metavar="N", help="the number of the first program")
    flag("--key", type=int, default=0, help="the random seed (default: 0)")
    flag("--workers", type=count, default=1, metavar="N", help="processes (default: 1)")
    flag("--max-seconds", type=float, metavar="S", help="begin no program after this long")
    flag("--timeout", type=float, default=60, metavar="S", help="a longer check is a hang (60)")
    flag("--operations", nargs="+", default=[], metavar="NAME", help="only these, or families")
    flag(
        "--preload", action="append", default=[], metavar="MODULE",
        help="a module or .py file that workers and scripts import first; repeatable",
    )  # fmt: skip
    flag("--save-to", metavar="DIR", help="write scripts and a summary to a new directory")
    flag("--progress", action=argparse.BooleanOptionalAction, help="default: in a terminal")
    flag("--json", action="store_true", help="print JSON in place of the report")
