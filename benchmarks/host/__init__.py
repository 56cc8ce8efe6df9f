"""Searches of code that JAX can't trace."""
