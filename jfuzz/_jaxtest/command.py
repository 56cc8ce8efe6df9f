"""Runs a campaign for the shell."""

from __future__ import annotations

import argparse
import dataclasses

from tqdm import tqdm

from jfuzz._core.types import InputError
from jfuzz._jaxtest import campaign
from jfuzz._jaxtest.generate import vocabulary
from jfuzz._jaxtest.summary import Record, Summary


def run(args: argparse.Namespace) -> Summary:
    for name in ("programs", "workers", "timeout", "max_seconds"):
        if (value := getattr(args, name)) is not None and not 0 < value <= 1e6:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} must be above 0 and at most a million, not {value}.")
    if args.first < 0:
        raise InputError(f"Programs are numbered from 0, so --first can't be {args.first}.")
    vocabulary(args.operations)  # A wrong name is refused before a directory is made.
    given = {
        field.name: getattr(args, field.name) for field in dataclasses.fields(campaign.Settings)
    }
    summary = Summary(given, args.save_to)
    hidden = None if args.progress is None else not args.progress
    with tqdm(
        desc="jfuzz", total=args.programs, unit=" programs", leave=False, disable=hidden
    ) as bar:

        def show(record: Record) -> None:
            if record.report and not bar.disable:
                bar.write(f"jfuzz: program {record.program}: {record.report.summary}", bar.fp)
            bar.update()

        campaign.run(campaign.Settings(**given), summary, show)
    summary.save()
    return summary
