"""Rewrites a jaxpr as one that computes the same with plain arrays, on one device.

Every pass takes a value to be written once, and the search decides itself where it runs.
"""
