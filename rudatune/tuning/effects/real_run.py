"""Getting a call ready for trials, which may take one real run of its reference.

Trials repeat a call many times. That is safe only if the call changes nothing but the data that
is copied for them, and one run on the caller's own arguments shows whether it does.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from rudatune.errors import Unsupported
from rudatune.results.request import Request
from rudatune.tunable import AnyTunable, function_of
from rudatune.tunable_set import SetSpec
from rudatune.tuning.effects.generators import SharedGenerators
from rudatune.tuning.effects.no_trace import silently
from rudatune.tuning.effects.watch import Watch
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.failures import ChangesState, NotRepeatable, NotTunable
from rudatune.tuning.trial.obstacles import check_inputs
from rudatune.values.trees import TooLarge, Tree

MOST_REFUSALS = 100  # of candidates that are offered the reference's role
_REMEDY = (
    "Trials would repeat that. Give the set a `reset` that undoes it, list the input in "
    "`read_only` if no candidate changes it, or describe its type with `register_type`."
)


class RealRun:
    """The reference's run on the caller's own arguments, of which one call has at most one."""

    def __init__(self, broken: Callable[[], Collection[str]]) -> None:
        self._broken = broken  # gives those that fail on this key, perhaps by crashing the process
        self.reference: AnyTunable | None = None  # once it has run
        self.counts = False  # it is the call's one run, so `result` is the call's
        self.result: Any = None
        self.seconds = 0.0
        self.is_allowed = True
        self.generators: list[Any] = []  # the random ones that the reference reaches
        self.has_raised = False
        self.has_drawn = False  # from a shared generator, so later runs will draw other numbers

    def result_or(self, run: Callable[..., Any], *arguments: Any) -> Any:
        """The call's result. The caller has already seen the warnings of a run that is dropped."""
        if self.counts:
            return self.result
        self.result = None
        return run(*arguments) if self.reference is None else silently(run, *arguments)

    def references(self, spec: SetSpec) -> Iterator[AnyTunable]:
        """The reference, and then those that take its role in turn."""
        broken = self._broken()
        return (each for each in itertools.islice(spec, MOST_REFUSALS) if each.name not in broken)

    def run(self, request: Request) -> None:
        """Its errors are the caller's. If it refuses, the next candidate takes its role."""
        clock, spec = request.device._backend.now, request.spec
        for tunable in self.references(spec):
            try:
                fn = function_of(tunable)
            except Exception:  # from a space's `make`, which says nothing about the call
                continue
            started, self.has_raised = clock(), True
            with contextlib.suppress(Exception if spec.reference_may_fail else Unsupported):
                self.result = fn(*request.inputs)
                self.reference, self.seconds = tunable, clock() - started
            self.has_raised = False
            if self.reference is not None:
                return


def set_up(
    request: Request, inputs: Inputs, real_run: RealRun | None, *, is_wanted: bool = False
) -> tuple[TrialCopies, Watch | None]:
    """The copies of `inputs` for trials, and a watch on the rest. Raises `NotTunable`.

    Without `real_run` the author has asked for the trials, so nothing is watched. `is_wanted` asks
    for a real run that counts, even if nothing needs watching.
    """
    spec, stream = request.spec, request.stream
    copies = TrialCopies(inputs, spec.read_only, stream)
    check_inputs(copies.tree, spec)
    if real_run is None or spec.reset is not None or real_run.reference is not None:
        return copies, None
    is_own = inputs is request.inputs
    watch = _watch(request, copies.tree, is_own)
    real_run.generators = list(watch.generators.values())
    if not (watch.is_needed or is_wanted):
        return copies, None
    if not real_run.is_allowed:
        raise NotRepeatable("it may change something that is not copied")
    before = copies.fresh() if is_own else inputs
    has_containers = copies.tree.has_mutable_copies or bool(copies.backups)
    data = Watch.of_what_is_copied(copies.tree, stream) if has_containers and is_own else None
    generators = SharedGenerators(real_run.generators)
    watch.wait_for_the_file_clock()
    with _deferring_hooks() as run_hooks:
        real_run.run(request)
    if real_run.reference is None:  # all refuse, which the trials will report
        return copies, None
    real_run.counts = True  # until it is known to have left no trace
    changed = watch.changed() if watch.is_needed else None
    copies.note_writes()
    is_written = any(r.is_written for r in copies.regions) or bool(data and data.changed())
    if is_own and not (changed or is_written or is_wanted):
        # So that a cold call gives the same bits as a warm one, the winner will answer.
        real_run.counts = False
        generators.rewind()
    else:
        real_run.has_drawn = generators.have_moved()
        run_hooks()
    if changed:
        message = f"its reference changes {changed}, which is not copied. {_REMEDY}"
        raise ChangesState(message, (spec.name, "changes state"))
    if is_written and is_own:
        copies = TrialCopies(before, spec.read_only, stream)
    return copies, watch if is_own else None


def _watch(request: Request, tree: Tree, is_own: bool) -> Watch:
    try:
        watch = Watch.of_what_is_shared(request.spec, tree, request.stream)
    except TooLarge as error:
        message = f"it cannot be watched for changes, since {error}. {_REMEDY}"
        raise NotRepeatable(message, (request.spec.name, "too large")) from None
    for path, value, _, _ in watch.unwatchable:
        # What `input_fn` has made is not the caller's.
        if is_own or not path.startswith("inputs") or any(value is each for each in request.inputs):
            name = type(value).__name__
            raise NotRepeatable(
                f"{path} is a {name}, which a call may change, and which can be neither copied "
                f"nor watched. {_REMEDY}",
                (request.spec.name, name),
            )
    if watch.is_needed and "torch" in sys.modules:
        from rudatune.torch_internals import has_dispatch_mode

        if has_dispatch_mode():  # it must see the run only if that counts, which is not yet known
            raise NotTunable("a dispatch mode of PyTorch is active")
    return watch


@contextlib.contextmanager
def _deferring_hooks() -> Iterator[Callable[[], None]]:
    if "torch" not in sys.modules:
        yield lambda: None
        return
    from rudatune.tuning.effects.torch_state import deferring_saved_tensor_hooks

    with deferring_saved_tensor_hooks() as run_hooks:
        yield run_hooks
