"""Functions that are called with NumPy arrays and never traced."""
