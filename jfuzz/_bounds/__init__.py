"""The prover: bounds on a function over a domain. It never searches, so a search may call it.

Every proof starts from a `subject`. `finiteness` proves by the intervals of `floats`, and `reals`
proves everything else.
"""
