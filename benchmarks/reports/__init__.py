"""Eleven public bug reports, each re-created by a model-written program.

A module has the faulty `fn`, the repaired `fixed`, and `search`, which asks for the fault with
ready-made domains and objectives only. `fails` is the independent judge of a finding, and `LINE`
is part of the line at fault.
"""
