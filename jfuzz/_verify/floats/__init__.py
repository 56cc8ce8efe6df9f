"""Intervals in the function's own floating point, to prove that no NaN or infinity can occur.

They enclose each value whether it is rounded or kept wider, fused or not, flushed to zero or not,
and summed in any order. They run in NumPy, so nothing is compiled and nothing is rewritten.
"""
