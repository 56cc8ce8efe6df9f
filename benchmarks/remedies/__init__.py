def adding_to(cases):
    def case(low, high, usual=(-2, 2), fault="non_finite"):
        """Valid inputs lie from `low` to `high`, and ordinary ones in the range `usual`."""

        def register(fn):
            cases[fn.__name__] = fn, (low, high), usual, fault
            return fn

        return register

    return case
