"""Lists the benchmarks, or runs them: python -m benchmarks [NAME | all] [--quick] [options]."""

import ast
import pathlib
import subprocess
import sys
import time

HERE = pathlib.Path(__file__).parent


def summaries():
    """A benchmark is a module that takes the common options."""
    found = {}
    for path in sorted(HERE.rglob("*.py")):
        source = path.read_text()
        if "common.parser(" in source and path.resolve() != pathlib.Path(__file__).resolve():
            parts = path.relative_to(HERE).with_suffix("").parts
            name = ".".join(part for part in parts if part != "__main__")
            found[name] = " ".join(ast.get_docstring(ast.parse(source)).split("\n\n")[0].split())
    return found


def main(name=None, *options):
    known = summaries()
    if name not in (*known, "all"):
        print(__doc__, "", *(f"{n:20} {summary}" for n, summary in known.items()), sep="\n")
        return name not in (None, "-h", "--help")
    failed = []
    for each in known if name == "all" else [name]:
        print(f"# {each}: {known[each]}\n", flush=True)
        started = time.perf_counter()
        if subprocess.call([sys.executable, "-m", f"benchmarks.{each}", *options]):
            failed.append(each)
        print(f"({each} took {time.perf_counter() - started:.0f} s)\n", flush=True)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
