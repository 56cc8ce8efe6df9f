"""Fuzzes the functions of JAX, Optax and Flax. See docs/library-faults.md."""
