"""Runs a program: as it is, recorded, or changed."""
