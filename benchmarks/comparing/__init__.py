"""Correct pairs of implementations, and faults that are generated in them."""
