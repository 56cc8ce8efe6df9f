"""What is known of each JAX primitive. Every pass reads it from here.

`facts` has the table, with an entry for each primitive. `curves` has the ranges and bound rules of
functions of one variable, and `moves` has the primitives that only move elements, in NumPy.
"""
