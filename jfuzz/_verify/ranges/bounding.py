"""`jfuzz.output_range`: checks its arguments, and gathers bounds, values and reasons."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable

import jax
import numpy as np

from jfuzz._bounds import clock
from jfuzz._bounds.grid import Grid
from jfuzz._bounds.reals.graph import Unsupported
from jfuzz._bounds.subject import Subject
from jfuzz._core import compiling
from jfuzz._core.codes import Region
from jfuzz._core.noise import Noise, key_words
from jfuzz._core.settings import own_settings
from jfuzz._core.types import Array, InputError, PyTree, is_complex, is_key, is_traced
from jfuzz._findings.confirm import Confirmer
from jfuzz._frontends.target import Target, arrays_of, require_arrays
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._verify.ranges.attained import Attained
from jfuzz._verify.ranges.closing import Closer, Questions
from jfuzz._verify.results import Ranges
from jfuzz.domains._shapes import Shapes

_DRAWS, _MOST_DRAWS = 256, 16384  # For a seed without bounds, and in all: a few seconds.
_ROUNDING = 1e-3  # Of an element's size. A gap beyond it is more than rounding.
_ROUNDING_ULPS = 64  # The same in half precision, where a few dozen operations round by more.
_UNDEFINED = "the function gives NaN, raises or doesn't end for some input"
_MAY_BE_UNDEFINED = "bounds can't show that every value is defined and finite"
_ESCAPES = "the compiled function gave a value outside its bounds"
_JUMPS = "rounding error, or a jump that it can tip, keeps a gap open"


@own_settings()
def output_range(
    fn: Callable[..., PyTree],
    seeds: PyTree = None,
    *,
    domain: PyTree,
    params: PyTree = None,
    batched: bool = False,
    max_seconds: float | None = None,
) -> Ranges:
    """Proves bounds on every element of the output, and finds inputs that come close to them.

    The two close in until each gap is down to rounding error, or to 1e-5 of its element's range.
    What can't be bounded gets -inf and inf, and a reason. Ctrl-C returns what is known so far.

    Args:
        fn, seeds, params, batched: As for `jfuzz.run`.
        domain: The inputs to cover. Each seed's part of it gets its own ranges.
        max_seconds: When to stop closing in, for all seeds together and with compilation.
            By default 120.

    >>> from jfuzz import domains
    >>> ranges = output_range(lambda x: x * x - x, np.zeros(1), domain=domains.box(-2, 2))
    >>> ranges.low.round(3), ranges.high.round(3)
    (array([-0.25]), array([6.]))
    """
    started, seconds = time.monotonic(), clock.seconds_of(max_seconds)
    if domain is None:
        raise InputError(
            "output_range has no default domain, since the ranges depend on it. "
            "Pass, say, domain=domains.box(low, high)."
        )
    target, arrays = Target.of(fn, params, batched), arrays_of(params)
    if is_traced((seeds, arrays)):
        raise InputError("output_range needs real values: call it outside jit, grad and vmap.")
    shapes = Shapes(domain, seeds, drawn=1)
    if shapes.count > 1:
        raise InputError(
            f"output_range takes one shape, but the domain has {shapes.count:,}. Replace each "
            "size() by a number, and call it once for each shape."
        )
    with clock.limit(seconds):
        survey = _Survey(Subject(target, arrays, shapes.own_seeds[0], shapes.domain))
        stopped = clock.TIME_RAN_OUT
        try:
            with contextlib.suppress(clock.OutOfTime):
                survey.run()
        except KeyboardInterrupt:
            stopped = "it was interrupted"
    (bounds, reasons), attained, own = survey.verdicts(stopped), survey.attained, survey.groups
    return Ranges(
        attained.like_outputs(bounds[own, 0]),
        attained.like_outputs(0.0 - bounds[own, 1]),
        attained.values(0, own),
        attained.values(1, own),
        attained.inputs(0, own),
        attained.inputs(1, own),
        [reasons[group] for group in own],
        time.monotonic() - started,
        target.name,
        repr(domain),
    )


class _Survey:
    """Seeds with the same part of the domain form one group, which the first stands for."""

    def __init__(self, subject: Subject) -> None:
        self.subject, target, arrays = subject, subject.target, subject.arrays
        require_arrays(subject.outputs, target.name)
        _require_ordered(target.name, subject.outputs)
        self.program, _ = trace(target, arrays, subject.example, raises=True)
        self.groups = np.arange(subject.count)
        self.grid: Grid | None = None
        self.closer: Closer | None = None
        self.refusal = ""
        try:
            self.grid = subject.grid
            for group, twins in enumerate(self.grid.twins(None).values()):
                self.groups[twins] = group
        except Unsupported as error:
            self.refusal = str(error)
        self.firsts = np.unique(self.groups, return_index=True)[1]
        confirmer = Confirmer(target, [], self.program)
        self.attained = Attained(confirmer, arrays, subject.outputs, len(self.firsts))
        for seed, group in enumerate(self.groups.tolist()):
            self.attained.visit(group, subject.seed(seed))

    def run(self) -> None:
        if not self.attained.least.size:
            return
        if self.grid:
            try:
                questions = Questions(self.subject, self.program)
                self.closer = Closer(questions, self.attained, self.firsts)
                self.closer.run()
            except Unsupported as error:
                self.refusal = str(error)
        if len(unbounded := np.flatnonzero(np.isinf(self._proved).any((1, 2)))):
            self._sample(unbounded)

    @property
    def _proved(self) -> np.ndarray:
        return self.closer.proved if self.closer else np.full(self.attained.seen.shape, -np.inf)

    def _sample(self, groups: np.ndarray) -> None:
        """Without bounds to steer by, corners and random draws widen the attained values."""
        if self.grid:
            for group, seed in zip(groups, self.firsts[groups].tolist()):
                clock.check_time()
                for corner in self.grid.corners(seed):
                    self.attained.visit(group, self.grid.decode(seed, corner), corner)
        subject = self.subject
        regions, noise = jax.device_get(subject.space.regions(subject.seeds)), Noise(*key_words(0))

        @functools.partial(compiling.jit, options=compiling.HASTY)
        def draw(number: Array, region: Region, seed: PyTree) -> PyTree:
            return subject.space.draw(noise.fold(number), region, seed)

        for number, group in itertools.islice(
            itertools.product(range(_DRAWS), groups), _MOST_DRAWS
        ):
            clock.check_time()
            seed = self.firsts[group]
            region = jax.tree.map(lambda a, seed=seed: a[min(seed, len(a) - 1)], regions)
            self.attained.visit(group, draw(np.int32(number), region, subject.seed(seed)))

    def verdicts(self, stopped: str) -> tuple[np.ndarray, list[str]]:
        """The least values that hold, and a reason for each group."""
        attained, closer = self.attained, self.closer
        seen, proved, nowhere = attained.seen, self._proved, np.zeros(attained.seen.shape, bool)
        sizes = np.nan_to_num(np.abs(seen), posinf=0).sum(1, keepdims=True)
        rounding = sizes * np.maximum(_ROUNDING, _ROUNDING_ULPS * attained.eps) * (attained.eps > 0)
        # No value should pass a proved bound, but the function has the last word.
        escapes, undefined = (proved > seen).any(1, keepdims=True), attained.undefined[:, None]
        is_rounded = (attained.eps == 0) & (np.abs(proved) >= 2**53)  # An integer, by float64.
        bounds = np.where(is_rounded, np.nextafter(proved, -np.inf), proved)
        bounds = np.where(escapes | undefined, -np.inf, bounds)

        is_open = nowhere.copy()
        is_open.flat[closer.open_rows() if closer else slice(None)] = True
        causes = {self.refusal: ~nowhere} if self.refusal else {}
        for number, refusal in closer.questions.refusals.items() if closer else ():
            causes.setdefault(refusal, nowhere.copy())[..., attained.places[number]] = True
        causes |= {
            _UNDEFINED: undefined,
            _ESCAPES: escapes,
            stopped: is_open,
            _MAY_BE_UNDEFINED: bounds == -np.inf,
            _JUMPS: (attained.least - bounds > rounding) & np.isfinite(attained.least),
        }
        reasons: list[list[str]] = [[] for _ in self.firsts]
        explained = nowhere
        for cause, where in causes.items():  # Each row gives only its first.
            for group in np.flatnonzero((where & ~explained).any((1, 2))):
                reasons[group].append(cause)
            explained = explained | where
        return bounds, ["; ".join(own) for own in reasons]


def _require_ordered(name: str, outputs: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(outputs):
        if is_complex(leaf) or is_key(leaf):
            raise InputError(
                f"{name} returns y{jax.tree_util.keystr(path)} as {leaf.dtype}, which has no order "
                "and so no range. Return real numbers, such as the real and imaginary parts."
            )
