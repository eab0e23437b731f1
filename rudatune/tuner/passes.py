"""The one rule: a candidate answers a kind of call only after it has passed on such a call."""

from __future__ import annotations

import attrs

from rudatune.results.evidence import Evidence
from rudatune.results.lookup import Results
from rudatune.results.request import Request
from rudatune.store.passes import PassGroup
from rudatune.tuner.hit.answer import Answer
from rudatune.tuner.modes import Choice, Guess, Mode, reference_of
from rudatune.tuning.select.catalog import untuned_choices
from rudatune.values.signature.atoms import are_unrolled
from rudatune.values.signature.constants import still_constant


def answer_for(request: Request, choice: Choice, mode: Mode, results: Results) -> Answer:
    """Who answers a real call, by what is known now. It runs nothing."""
    evidence = _evidence(request, choice, results)
    if not _needs_a_pass(request, choice, mode, evidence):
        return trusting(request, choice, results)
    reference, untuned = reference_of(request, choice), mode.untuned(request, choice)
    passed: dict[str, PassGroup] = {}
    waiting: list[str] = []
    for name in choice.names:
        if name in (reference, untuned[0]):
            break
        if group := _pass_of(request, evidence, name):
            passed[name] = group
        elif not passed:
            waiting.append(name)
    # If the reference refuses, its role passes on, so those after it need no pass.
    last = [*(untuned if passed or waiting else ()), *choice.names[:1], reference, *choice.names]
    last = [name for name in last if name not in waiting] + waiting
    if not passed:
        answer = Answer(names=tuple(dict.fromkeys(last)), waiting=tuple(waiting))
        return _by_signature(request, answer, is_needed=bool(waiting))
    (first, group), *others = passed.items()
    runners_up = [name for name, each in others if not (each.constant or each.copy_orders)]
    places = request.signature.scalar_places.items()
    return Answer(
        names=tuple(dict.fromkeys([first, *runners_up, *untuned, reference, *choice.names])),
        waiting=tuple(waiting),
        copy_orders=group.copy_orders,
        has_passed=True,
        is_by_signature=True,
        free_places=frozenset(place for at, place in places if group.steps[at] == 1),
        constant=group.constant,
    )


def trusting(request: Request, choice: Choice, results: Results) -> Answer:
    """The answer where the first candidate is trusted for its whole key."""
    evidence, (first, *others) = _evidence(request, choice, results), choice.names
    names = (first, *(name for name in others if not evidence.copy_orders(name)))
    answer = Answer(names=names, copy_orders=evidence.copy_orders(first))
    return _by_signature(request, answer, is_needed=False)


def answer_while_tracing(request: Request, choice: Choice, results: Results) -> Answer:
    """No check can run, so a result is trusted unless it was edited, and a prediction is not."""
    evidence = _evidence(request, choice, results)
    if isinstance(choice, Guess) and choice.is_predicted:
        names = untuned_choices(request, results.own_record(request))
    else:
        is_out = evidence.is_edited if choice.result else lambda name: False
        names = tuple(n for n in choice.names if not (is_out(n) or evidence.copy_orders(n)))
    return Answer(names=names or (request.spec.reference.name,), is_kept=False)


def _needs_a_pass(request: Request, choice: Choice, mode: Mode, evidence: Evidence) -> bool:
    result, is_predicted = choice.result, isinstance(choice, Guess) and choice.is_predicted
    if not request.spec.checked or (result.record.pinned if result else not is_predicted):
        return False
    if mode.runs_trials and request.settings.verify:
        return True
    return result is not None and evidence.is_edited(choice.names[0])


def _evidence(request: Request, choice: Choice, results: Results) -> Evidence:
    own, chosen = results.own_record(request), choice.result.record if choice.result else None
    return Evidence(request, own, None if chosen is own else chosen)


def _pass_of(request: Request, evidence: Evidence, name: str) -> PassGroup | None:
    for group in evidence.covering(name):
        if not group.constant or still_constant(group.constant, request.arrays, request.stream):
            return group
    return None


def _by_signature(request: Request, answer: Answer, *, is_needed: bool) -> Answer:
    """A signature that gives the key is read in any case, since that is quicker than the key."""
    if is_needed:
        return attrs.evolve(answer, is_by_signature=True)
    if request.spec.key_follows_signature and are_unrolled(request.inputs):
        free = frozenset(request.signature.scalar_places.values())
        return attrs.evolve(answer, is_by_signature=True, free_places=free)
    return answer
