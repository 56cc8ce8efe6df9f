"""Tests JAX itself on generated programs: the `jfuzz compiler` command. See docs/compiler.md."""
