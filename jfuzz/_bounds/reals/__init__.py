"""Bounds on a program over a box, in real arithmetic with room for its rounding.

`lowering` turns a program into a `graph` of `linear` and `nonlinear` operations, `clauses` states
the property, `crown` bounds it, and `branching` splits what stays open: by its inputs if they are
few, and else by its `units`.
"""
