"""Fixes: read from the source, rewritten by a table, written back in, and checked."""
