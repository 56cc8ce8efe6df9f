"""The prover's own objects, for the tests that must keep it from running the function."""

from jfuzz import domains, objectives
from jfuzz._bounds.subject import Property, Subject
from jfuzz._frontends.target import Target


def property_of(fn, like, objective=None, domain=None):
    """By default, that `fn` is positive on a box that holds the example `like`."""
    domain = domain or domains.ball(1)
    subject = Subject(Target.of(fn, None, False), [], like[None], domain)
    return Property(subject, objective or objectives.violates(lambda x, y: y))
