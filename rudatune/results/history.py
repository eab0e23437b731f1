"""What an earlier record still proves about today's set, and how new trials join it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from rudatune.decision import Trial
from rudatune.results.request import Request
from rudatune.store.key_format import describe_key
from rudatune.store.record import Record
from rudatune.tunable import AnyTunable

# How the reasons begin for candidates that must never run in the caller's process.
LOST_THE_DEVICE = "lost the device"
IN_ISOLATION = "its isolated run"


class History:
    def __init__(self, request: Request, record: Record | None) -> None:
        self._request = request
        self.record = record
        self.trials: dict[str, Trial] = {}  # of today's candidates, unedited since
        self.standing: list[AnyTunable] = []  # the ok ones among those, the winner first
        self._absent: dict[str, Trial] = {}  # kept in case the set gets them back
        if record is not None:
            self._read(record)

    def _read(self, record: Record) -> None:
        spec, sources = self._request.spec, self._request.sources
        unedited = {}
        for trial in record.trials:
            if (tunable := spec.find(trial.name)) is None:
                self._absent[trial.name] = trial
            elif record.sources.get(trial.name) == sources.of(tunable):
                unedited[trial.name] = tunable
                self.trials[trial.name] = trial
        self.standing = [unedited[name] for name in record.ranking if name in unedited]
        # "Wrong" meant "unlike the reference", so it lapses with that reference. And with nobody
        # left to answer, all get another chance but those that would cost the device again.
        self.trials = {
            name: trial
            for name, trial in self.trials.items()
            if trial.reason.startswith(LOST_THE_DEVICE)
            or (self.standing and (trial.status != "wrong" or record.reference in unedited))
        }

    @property
    def is_finished(self) -> bool:
        return self.record is not None and self.record.finished and bool(self.standing)

    def has_changed(self, member: str) -> bool:
        """Whether this candidate, space or heuristic is new or edited."""
        before = self.record.members.get(member) if self.record else None
        return before != self._request.sources.members[member]

    def extended(
        self,
        trials: Mapping[str, Trial],
        ranking: Sequence[str],
        *,
        reference: str | None,
        unsettled: Collection[str],
        covered: Collection[str],
        finished: bool,
    ) -> Record:
        """The record after new `trials`, whose race gave `ranking`.

        The `unsettled` candidates get another trial later. `covered` names the members that
        need no new look in a later process.
        """
        request, old = self._request, self.record
        merged = {**self._absent, **self.trials, **trials}
        sources = {n: s for n, s in (old.sources if old else {}).items() if n in self._absent}
        for name in merged.keys() - self._absent.keys() - set(unsettled):
            if tunable := request.spec.find(name):
                sources[name] = request.sources.of(tunable)
        today = request.sources.members
        members = {n: d for n, d in (old.members if old else {}).items() if n not in today}
        return Record(
            address=request.address,
            key_text=describe_key(request.key),
            arch=request.device.arch,
            toolchain=request.device._backend.toolchain,
            ranking=self._merge_rankings(merged, ranking),
            trials=tuple(merged.values()),
            reference=reference or (old.reference if old else ""),
            finished=finished,
            sources=sources,
            members=members | {name: today[name] for name in covered},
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
