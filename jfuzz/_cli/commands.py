"""What each subcommand does, and its exit code."""

from __future__ import annotations

import argparse
import contextlib
import functools
import inspect
import os
import pathlib
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

import jfuzz
from jfuzz import domains, objectives, references
from jfuzz._cli import arguments
from jfuzz._cli.seeds import Table, read_seeds
from jfuzz._core import disk_cache
from jfuzz._core.types import InputError, PyTree, take
from jfuzz._frontends.imports import resolve
from jfuzz._frontends.onnx import MissingExtra, require
from jfuzz._results.fields import PASSING
from jfuzz._results.result import Result

CLEAN, FINDINGS, BAD_INPUT, CRASH, UNDECIDED, INTERRUPTED = 0, 1, 2, 3, 4, 130


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(sys.argv[1:] if argv is None else argv)
    try:
        return _dispatch(args)
    except (InputError, MissingExtra) as error:
        print(f"jfuzz: error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:  # Left alone, Python would exit with 1, which here means findings.
        traceback.print_exc()
        return CRASH


def _dispatch(args: argparse.Namespace) -> int:
    if args.command == "demo":
        from jfuzz._cli import demo

        with disk_cache.turned_on():
            demo.main()
        return CLEAN
    if args.command == "compiler":
        from jfuzz._jaxtest import campaign

        summary = campaign.command(args)
        _print(summary.to_json() if args.json else str(summary))
        if any(report.confirmed for report in summary.reports):
            return FINDINGS
        if summary.stop_reason == "interrupted":
            return INTERRUPTED
        return CLEAN if summary.checks() else UNDECIDED
    if args.command == "verify":
        return _verify(args)
    page = _page_path(args.html) if args.html else None  # Checked before a long run, not after.
    with (
        contextlib.redirect_stdout(sys.stderr),  # The user's own prints must not spoil the JSON.
        warnings.catch_warnings(action="ignore", category=jfuzz.HealthWarning),  # In the report.
    ):
        commands = {"run": _run, "explain": _explain, "show": _show, "replay": _replay}
        work = commands[args.command](args)
        # Only now, since the user's modules may set up their own cache. A report compiles too.
        with contextlib.nullcontext() if args.command == "show" else disk_cache.turned_on():
            result = work()
            report = result.to_json() if args.json else str(result)
    _print(report)
    if page:
        try:
            page.write_text(result.to_html(), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise InputError(f"Can't write {page}: {error.strerror}.") from error
    if result.findings:
        return FINDINGS
    if result.stop_reason == "interrupted":
        return INTERRUPTED
    return CLEAN if result.status_allowing(args.allow) in PASSING else UNDECIDED


def _verify(args: argparse.Namespace) -> int:
    require("onnx", "onnxruntime")
    from jfuzz._verify.vnnlib.deciding import decide

    if not args.timeout > 0:
        raise InputError(f"--timeout must be a positive number of seconds, not {args.timeout}.")
    with disk_cache.turned_on():
        answer = decide(pathlib.Path(args.model), pathlib.Path(args.property), args.timeout)
    _print(str(answer))
    if answer.reason:
        print(f"jfuzz: {answer.reason}", file=sys.stderr)
    return {"unsat": CLEAN, "sat": FINDINGS}.get(answer.verdict, UNDECIDED)


def _function(args: argparse.Namespace) -> Callable[..., PyTree]:
    """An ONNX model brings its own params, which `args.own_params` then holds."""
    if not args.function.lower().endswith((".onnx", ".onnx.gz")):
        return resolve(args.function)
    fn, args.own_params = jfuzz.load_onnx(args.function)
    return fn


def _run(args: argparse.Namespace) -> Callable[[], Result]:
    if not (args.seeds or args.shape is not None or args.domain):
        raise InputError("Give --seeds FILE, or --shape AXES with bounds such as --box LOW HIGH.")
    seeds = _read(args.seeds, args) if args.seeds else None
    passed_on = (
        "max_executions max_seconds max_findings per_seed batch_size key save_to resume progress"
    )
    fn = _function(args)
    options = {
        "domain": _with_shape(_domain(args), args),
        "params_domain": _params_domain(args),
        "strategy": getattr(jfuzz.strategies, args.strategy)() if args.strategy else None,
        **_call_options(args),
        **{name: getattr(args, name) for name in passed_on.split()},
    }
    return functools.partial(jfuzz.run, fn, seeds, **options)


def _read(path: str, args: argparse.Namespace, allows_nan: bool = False) -> PyTree:
    flags = "dtype", "drop", "decimal", "header", "delimiter", "encoding"
    return read_seeds(path, allows_nan=allows_nan, **{name: getattr(args, name) for name in flags})


def _explain(args: argparse.Namespace) -> Callable[[], Result]:
    path = args.input or args.seeds
    x = _read(path, args, allows_nan=True)
    x = x.values if isinstance(x, Table) else x
    if args.seeds or args.row is not None:
        rows, row = min(len(a) if a.ndim else 0 for a in jax.tree.leaves(x)), args.row or 0
        if not 0 <= row < rows:
            raise InputError(f"{path} has no row {row}: it has {rows:,}, and the first is row 0.")
        x = take(x, row)
    return functools.partial(jfuzz.explain, _function(args), x, **_call_options(args))


def _show(args: argparse.Namespace) -> Callable[[], Result]:
    return functools.partial(jfuzz.load, args.campaign)


def _replay(args: argparse.Namespace) -> Callable[[], Result]:
    fn = _function(args)  # First, because importing it may switch on 64-bit types.
    result = jfuzz.load(args.campaign, like=resolve(args.like) if args.like else None)
    return functools.partial(jfuzz.replay, fn, result, **_call_options(args))


def _call_options(args: argparse.Namespace) -> dict[str, Any]:
    params = resolve(args.params) if args.params else vars(args).get("own_params")
    if inspect.isfunction(params):
        raise InputError(f"{args.params} is a function. To call it: --params '{args.params}()'.")
    return {"params": params, "batched": args.batched, "objective": _objectives(args)}


def _objectives(args: argparse.Namespace) -> list[Any] | None:
    tolerances = {k: v for k in ("atol", "rtol") if (v := getattr(args, k)) is not None}
    if tolerances and not args.differs_from:
        raise InputError("--atol and --rtol are tolerances of --differs-from, which is missing.")
    chosen: list[Any] = []
    for name in args.objective:
        named = resolve(name) if ":" in name else _built_in_objective(name.replace("-", "_"))
        chosen += named if isinstance(named, list | tuple) else [named]
    chosen += [objectives.violates(resolve(name)) for name in args.violates]
    for name in args.differs_from:
        chosen.append(objectives.differs_from(_reference(name, args), **tolerances))
    chosen += [objectives.label_differs_from(_reference(n, args)) for n in args.label_differs_from]
    chosen += [objectives.too_many_iterations(limit) for limit in args.max_iterations]
    return chosen or None


def _reference(name: str, args: argparse.Namespace) -> Any:
    is_dtype = name in references.DTYPES
    return references.in_dtype(_function(args), name) if is_dtype else resolve(name)


def _built_in_objective(name: str) -> Any:
    def needs_nothing(factory: Any) -> bool:
        return all(p.default is not p.empty for p in inspect.signature(factory).parameters.values())

    known = [name for name in objectives.__all__ if needs_nothing(getattr(objectives, name))]
    if name not in known:
        raise InputError(
            f"--objective takes {', '.join(known)}, or module:name of one made in Python, not "
            f"{name!r}. See also --violates, --differs-from and --max-iterations."
        )
    return getattr(objectives, name)()


def _domain(args: argparse.Namespace) -> PyTree:
    text = {"tokens", "pad", "pad_side", "min_length", "keep", "max_changes"}
    flags = ("domain", "box", "per_element", "ball", "relative", "norm", "step", *text)
    given = {flag for flag in flags if all(getattr(args, flag) is not no for no in (None, False))}
    if "domain" in given and len(given) > 1:
        raise InputError("--domain says it all. Leave out the other flags for the domain.")
    if given & text and ("tokens" not in given or given - text):
        raise InputError(
            "--pad, --pad-side, --min-length, --keep and --max-changes go with --tokens, and no "
            "other domain does."
        )
    if {"box", "per_element"} <= given:
        raise InputError("--box and --per-element both set the bounds. Choose one.")
    if "norm" in given and "ball" not in given:
        raise InputError("--norm is the norm of --ball, which is missing.")
    if "step" in given and not given & {"box", "ball", "relative"}:
        raise InputError("--step needs --box, --ball or --relative.")

    if "domain" in given:
        name = args.domain.replace("-", "_")
        return getattr(domains, name)() if name in arguments.NAMED_DOMAINS else resolve(args.domain)
    if "tokens" in given:
        return domains.tokens(args.tokens, **{f: getattr(args, f) for f in given - {"tokens"}})
    bounds = domains.from_seeds(per_element=True) if args.per_element else None
    bounds = domains.box(*args.box) if args.box else bounds
    if "ball" in given:
        return domains.ball(args.ball, norm=args.norm or "inf", within=bounds, step=args.step)
    if "relative" in given:
        return domains.relative(args.relative, within=bounds, step=args.step)
    return domains.box(*args.box, step=args.step) if args.box else bounds


def _with_shape(domain: PyTree, args: argparse.Namespace) -> PyTree:
    if args.shape is None:
        return domain
    values = domains.from_seeds() if domain is None else domain
    return domains.arrays(args.shape, values, dtype=args.dtype)


def _params_domain(args: argparse.Namespace) -> PyTree:
    if args.params_ball is not None:
        return domains.ball(args.params_ball)
    if args.params_relative is not None:
        return domains.relative(args.params_relative)
    return resolve(args.params_domain) if args.params_domain else None


def _page_path(text: str) -> pathlib.Path:
    page = pathlib.Path(text)
    if page.suffix.lower() not in (".html", ".htm"):  # So that a slip can't overwrite the seeds.
        raise InputError(f"--html takes a file name that ends in .html, not {text}.")
    if not page.parent.is_dir():
        raise InputError(f"Can't write {page}: there is no directory {page.parent}.")
    return page


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
