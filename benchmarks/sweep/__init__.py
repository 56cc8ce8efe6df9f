"""Fuzzes JAX and its libraries. See docs/library-faults.md."""
