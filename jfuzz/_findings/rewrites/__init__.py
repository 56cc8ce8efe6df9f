"""Remedies that are tried: known patterns are rewritten in the traced program, and checked."""
