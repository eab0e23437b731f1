"""What a key's records show about whether a candidate may answer a call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from rudatune.decision import Trial
from rudatune.results.request import Request
from rudatune.store.passes import PassGroup, with_group
from rudatune.store.record import Cause, Record
from rudatune.tunable import AnyTunable
from rudatune.values.result_copies import CopyOrders
from rudatune.values.signature.constants import Places


class Verdict(NamedTuple):
    """A trial as it is stored: what users see, and what the tuner acts on."""

    trial: Trial
    cause: Cause | None = None
    compile_seconds: float = 0.0  # if it took long to get ready
    passed: PassGroup | None = None

    @property
    def is_a_refusal(self) -> bool:
        return self.trial.status == "unsupported" and self.cause is None


class Evidence:
    """Of a key's own record, and of a shipped one that it follows."""

    def __init__(self, request: Request, *records: Record | None) -> None:
        self._request = request
        self._records = [record for record in records if record is not None]

    def covering(self, name: str) -> list[PassGroup]:
        """The groups that cover the call's signature. Those on no constant array come first."""
        groups, captures = self._groups(name)
        if not groups:
            return []
        signature = self._request.signature
        values = [*signature.values, captures]
        groups = [g for g in groups if g.template == signature.template and g.covers(values)]
        return sorted(groups, key=lambda group: len(group.constant))

    def copy_orders(self, name: str) -> CopyOrders:
        """For a call whose signature is not read: as on the first that needed a copy."""
        groups = (group for record in self._records for group in record.passed.get(name, ()))
        return next((group.copy_orders for group in groups if group.copy_orders), ())

    def is_edited(self, name: str) -> bool:
        """Whether it or the reference has changed, and it has passed on nothing since."""
        spec, sources, record = self._request.spec, self._request.sources, self._records[-1]
        pair = [each for each in (spec.find(name), spec.reference) if each]
        is_unchanged = all(record.sources.get(t.name) in (None, sources.of(t)) for t in pair)
        if is_unchanged or record.pinned or name == spec.reference.name:
            return False
        groups, captures = self._groups(name)
        groups = [group for group in groups if group.rows]
        return not any(g.steps[-1] or captures in [row[-1] for row in g.rows] for g in groups)

    def _groups(self, name: str) -> tuple[list[PassGroup], int]:
        """Those of today's code, and the digest of what that captures."""
        groups = [group for record in self._records for group in record.passed.get(name, ())]
        if not groups or (tunable := self._request.spec.find(name)) is None:
            return [], 0
        code, captures = self._request.sources.pair(tunable)
        return [group for group in groups if group.code == code], captures


def pass_of(
    request: Request, tunable: AnyTunable, constant: Places | None, copy_orders: CopyOrders
) -> PassGroup:
    """That it agreed on this call. `constant` is `None` for made-up inputs, which prove nothing."""
    code, captures = request.sources.pair(tunable)
    if constant is None:
        return PassGroup(code=code, template="", copy_orders=copy_orders)
    signature = request.signature
    return PassGroup(
        code=code,
        template=signature.template,
        constant=constant,
        copy_orders=copy_orders,
        rows=((*signature.values, captures),),
    )


def with_verdicts(request: Request, verdicts: Mapping[str, Verdict], record: Record) -> Record:
    """`record` after a live check. A pass leaves the trials alone, since nothing was raced."""
    trials, passed = {trial.name: trial for trial in record.trials}, dict(record.passed)
    sources, causes = dict(record.sources), dict(record.causes)
    for name, verdict in verdicts.items():
        if verdict.passed is not None:
            passed[name] = with_group(passed.get(name, ()), verdict.passed)
        elif verdict.trial.status != "unsupported" and (tunable := request.spec.find(name)):
            trials[name], sources[name] = verdict.trial, request.sources.of(tunable)
            causes |= {name: verdict.cause} if verdict.cause else {}
            passed.pop(name, None)
    is_out = {name for name in verdicts if name in trials and trials[name].seconds is None}
    return attrs.evolve(
        record,
        ranking=tuple(name for name in record.ranking if name not in is_out),
        trials=tuple(trials.values()),
        sources=sources,
        causes=causes,
        passed=passed,
    )
