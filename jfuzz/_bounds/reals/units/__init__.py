"""Branch and bound on units, for a box with many inputs.

Over one box most of a network is linear. `condensing` folds that part into one matrix over the
few units that still bend, `ascent` bounds that small network, and `tree` splits its units.
The matrix has another shape for every box, so all this runs in NumPy, which compiles nothing.
"""
