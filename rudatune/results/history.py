"""What an earlier record still proves about today's set, and how new trials join it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import attrs

from rudatune.decision import Trial
from rudatune.results.evidence import Verdict
from rudatune.results.request import Request
from rudatune.store.passes import with_group
from rudatune.store.record import Cause, Record
from rudatune.tunable import AnyTunable


class History:
    """The trials of a key's earlier record that still hold.

    None does under another toolchain, and an edited candidate's does not. Another check or
    tolerance voids every comparison.
    """

    def __init__(self, request: Request, record: Record | None) -> None:
        self._request = request
        self.record = record if record and record.toolchain == request.toolchain else None
        self.trials: dict[str, Trial] = {}  # of today's candidates, unedited since
        self.passed: list[AnyTunable] = []  # the ok ones among those, the winner first
        self._absent: dict[str, Trial] = {}  # kept in case the set gets them back
        self.voided: list[AnyTunable] = []  # unedited, but to be tried again
        if self.record is not None:
            self._read(self.record)

    def _read(self, record: Record) -> None:
        spec, sources = self._request.spec, self._request.sources
        unedited = {}
        for trial in record.trials:
            tunable = spec.find(trial.name)
            was_compared = trial.status in ("ok", "wrong")
            is_void = was_compared and record.check != sources.check
            is_void |= not record.members and trial.name not in record.sources
            if is_void and trial.name not in record.unsafe_names:
                self.voided += [tunable] if tunable else []
            elif tunable is None:
                self._absent[trial.name] = trial
            elif record.sources.get(trial.name) == sources.of(tunable):
                unedited[trial.name] = tunable
                self.trials[trial.name] = trial
        self.passed = [unedited[name] for name in record.ranking if name in unedited]
        # "Wrong" meant "unlike the reference", so it no longer holds once the reference is edited.
        # If no candidate is left to answer, all are tried again, except those that faulted.
        self.trials = {
            name: trial
            for name, trial in self.trials.items()
            if record.causes.get(name) is Cause.CONTEXT_LOST
            or (self.passed and (trial.status != "wrong" or record.reference in unedited))
        }

    @property
    def is_finished(self) -> bool:
        return self.record is not None and self.record.finished and bool(self.passed)

    def has_changed(self, member: str) -> bool:
        """Whether this candidate, space or heuristic is new or edited."""
        before = self.record.members.get(member) if self.record else None
        return before != self._request.sources.members[member]

    def brought_up_to_date(self) -> Record:
        """The record for today's set, which has nothing new to try."""
        assert self.record is not None
        record = self.extended({}, covered=self._request.sources.members, finished=True)
        old = self.record
        return attrs.evolve(
            record, constant=old.constant, confirmed=old.confirmed, settled=old.settled
        )

    def extended(
        self,
        verdicts: Mapping[str, Verdict],
        ranking: Sequence[str] = (),
        *,
        reference: str | None = None,
        retry: Collection[str] = (),
        covered: Collection[str] = (),
        finished: bool = False,
        shortlisted: bool | None = None,
        constant: Collection[int] = (),
        disturbed: bool = False,
    ) -> Record:
        """The record after new `verdicts`, whose race gave `ranking`.

        The candidates in `retry` get another trial later. `covered` names the members that need
        no new look in a later process.
        """
        request, old = self._request, self.record or self._request.empty_record()
        merged = self._absent | self.trials | {n: each.trial for n, each in verdicts.items()}
        sources = {name: digest for name, digest in old.sources.items() if name in self._absent}
        for name in merged.keys() - self._absent.keys() - set(retry):
            if tunable := request.spec.find(name):
                sources[name] = request.sources.of(tunable)
        causes = {**old.causes, **{name: each.cause for name, each in verdicts.items()}}
        compiles = {n: each.compile_seconds for n, each in verdicts.items() if each.compile_seconds}
        passed = {n: each for n, each in old.passed.items() if n not in verdicts}
        for name, verdict in verdicts.items():
            if verdict.passed is not None:
                passed[name] = with_group(old.passed.get(name, ()), verdict.passed)
        today = request.sources.members
        members = {name: digest for name, digest in old.members.items() if name not in today}
        return attrs.evolve(
            request.empty_record(),
            ranking=self._merge_rankings(merged, ranking),
            trials=tuple(merged.values()),
            reference=reference or old.reference,
            finished=finished,
            shortlisted=old.shortlisted if shortlisted is None else shortlisted,
            compile_seconds={
                n: s for n, s in {**old.compile_seconds, **compiles}.items() if n in merged
            },
            check=request.sources.check,
            passed=passed,
            constant=tuple(at for at in constant if not old.ranking or at in old.constant),
            disturbed=disturbed or old.disturbed,
            sources=sources,
            members=members | {name: today[name] for name in covered},
            causes={name: cause for name, cause in causes.items() if cause and name in merged},
        )

    def _merge_rankings(self, trials: Mapping[str, Trial], new: Sequence[str]) -> tuple[str, ...]:
        seconds = {n: trial.seconds for n, trial in trials.items() if trial.seconds is not None}
        old = [name for name in (self.record.ranking if self.record else ()) if name in seconds]
        if not new:
            return tuple(old)
        winner = new[0]
        # An absent candidate that was faster leads again in a set that has it.
        ahead = [name for name in old if name in self._absent and seconds[name] < seconds[winner]]
        rest = [name for name in dict.fromkeys([*new[1:], *old]) if name not in (winner, *ahead)]
        return (*ahead, winner, *sorted(rest, key=seconds.__getitem__))
