"""The `jfuzz` command. docs/shell.md is its manual."""

from jfuzz._cli.commands import main

__all__ = ["main"]
