"""Intervals in the function's own floating point, to prove that no NaN or infinity can occur.

They enclose each value whether it is rounded or kept wider, fused or not, flushed to zero or not,
and summed in any order. They run in NumPy, over the function as it is written and over the
program that XLA compiles from it.
"""
