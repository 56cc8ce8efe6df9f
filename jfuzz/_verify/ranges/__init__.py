"""`jfuzz.output_range`: proved bounds on a function's outputs, beside values that it attains.

Both ends of an element are sought as a least value: that of `y`, and that of `-y`. So the arrays
here are [seeds, 2, elements], and a *row* is a flat index into them.
"""
