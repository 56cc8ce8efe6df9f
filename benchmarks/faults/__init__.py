"""38 programs that behave on ordinary inputs and fail on rare valid ones.

Each re-creates the mechanism of one public bug report (`case.source`). The networks, boxes and
gains are invented and model-written, and were tuned to be hard, so hit rates describe this suite
and not the reporters' programs. `shallow.fails` is the independent judge, `case.fixed` the
repaired control, and `case.witness` a failing input that the search never sees.
"""

from benchmarks.faults import deep, shallow
from jfuzz import domains, objectives

CASES = [*shallow.CASES, *deep.CASES]


def options(case):
    """The domain and objective of a case, as arguments of `jfuzz.run`."""
    if case.kind == "differs":
        objective = objectives.differs_from(case.reference, atol=case.atol, rtol=case.rtol)
    else:
        objective = (
            objectives.non_finite() if case.kind == "value" else objectives.non_finite_grad()
        )
    return {"domain": domains.box(case.low, case.high), "objective": objective}
