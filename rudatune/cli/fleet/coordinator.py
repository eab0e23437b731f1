"""Handing out jobs: one at a time per device, and each once per hardware model."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from rudatune import LocalTuner
from rudatune.cli.problems.jobs import Job
from rudatune.cli.terminal import note
from rudatune.cli.tuning import Outcome
from rudatune.settings import resolve
from rudatune.store.choose import open_store
from rudatune.store.protocol import Store
from rudatune.store.record import Address, Record

MAX_ATTEMPTS = 3  # a job that costs this many workers is given up
START_SECONDS = 300.0  # for a worker to get its device, which another program may hold

Ended = Iterator[tuple[int, Outcome]]


@attrs.define(eq=False)
class Seat:
    """One device of the cluster, and the worker beside it."""

    node: str
    start: Callable[[], Any]  # returns a new worker's handle
    worker: Any = None
    started: float = 0.0
    model: str | None = None  # known once the worker has answered
    position: int | None = None  # of its job
    address: Address | None = None  # of the key that it is tuning


class Coordinator:
    """It alone writes to the store, so the workers need no way to reach it."""

    def __init__(self, ray: Any, jobs: Sequence[Job], *, force: bool, widen: bool) -> None:
        self._ray, self._jobs, self._force, self._widen = ray, jobs, force, widen
        self._queues: dict[str, deque[int]] = {}  # by model
        self._idle: dict[str, list[Seat]] = {}
        self._calls: dict[Any, Seat] = {}
        self._followers: dict[Address, list[int]] = {}  # jobs whose key is being tuned
        self._outcomes: dict[Address, Outcome] = {}
        self._attempts: Counter[tuple[str, int]] = Counter()
        self._stores: dict[LocalTuner, Store] = {}
        self._last_trouble = "the cluster has no such device"

    def run(self, seats: Sequence[Seat]) -> Ended:
        try:
            for seat in seats:
                self._start(seat)
            while self._calls:
                ready, _ = self._ray.wait(list(self._calls), timeout=1.0)
                for call in ready:
                    yield from self._take_answer(call)
                self._drop_late_starters()
        finally:
            for seat in seats:
                if seat.worker is not None:
                    self._ray.kill(seat.worker)
        if not self._queues:
            raise RuntimeError(f"no worker could start: {self._last_trouble}")
        for model, queue in self._queues.items():
            for position in queue:
                yield position, Outcome(error=f"no worker is left on {model}")

    def _start(self, seat: Seat) -> None:
        seat.worker, seat.started = seat.start(), time.monotonic()
        seat.model = seat.position = seat.address = None
        self._calls[seat.worker.model.remote(self._jobs[0])] = seat

    def _take_answer(self, call: Any) -> Ended:
        seat = self._calls.pop(call)
        try:
            answer = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            yield from self._replace(seat, _reason_of(error))
            return
        if seat.model is None:
            seat.model = answer
            self._queues.setdefault(answer, deque(range(len(self._jobs))))
        elif seat.address is not None:
            yield from self._finish(seat, *answer)
        elif isinstance(answer, Outcome):
            yield self._position_of(seat), answer
        elif answer in self._outcomes:
            yield self._position_of(seat), attrs.evolve(self._outcomes[answer], was_tuned=False)
        elif answer in self._followers:
            self._followers[answer].append(self._position_of(seat))
        else:
            seat.address, self._followers[answer] = answer, []
            standing = None if self._force else self._store_of(seat).load(answer)
            self._calls[seat.worker.tune.remote(standing, self._widen)] = seat
            return
        seat.position = seat.address = None
        self._idle.setdefault(str(seat.model), []).append(seat)
        self._hand_out(str(seat.model))

    def _finish(self, seat: Seat, outcome: Outcome, record: Record | None) -> Ended:
        assert seat.address is not None
        if record is not None and outcome.was_tuned and not self._store_of(seat).save(record):
            outcome = Outcome(error="it was tuned, but the result could not be stored")
        self._outcomes[seat.address] = outcome
        yield self._position_of(seat), outcome
        for position in self._followers.pop(seat.address):
            yield position, attrs.evolve(outcome, was_tuned=False)

    def _hand_out(self, model: str) -> None:
        queue, idle = self._queues[model], self._idle.get(model, [])
        while queue and idle:
            seat = idle.pop()
            seat.position = queue.popleft()
            self._calls[seat.worker.open.remote(self._jobs[seat.position])] = seat

    def _replace(self, seat: Seat, trouble: str) -> Ended:
        """Put a lost worker's job back, and try a new worker in its seat."""
        self._ray.kill(seat.worker)
        self._last_trouble = trouble
        if seat.model is None:
            note(f"warning: no worker can start on {seat.node}: {trouble}")
            return
        position, queue = self._position_of(seat), self._queues[seat.model]
        note(f"warning: lost a worker on {seat.node}, at {self._jobs[position].name}: {trouble}")
        if seat.address is not None:
            queue.extend(self._followers.pop(seat.address))
        self._attempts[seat.model, position] += 1
        if self._attempts[seat.model, position] < MAX_ATTEMPTS:
            queue.appendleft(position)
        else:
            yield position, Outcome(error=f"it cost {MAX_ATTEMPTS} workers: {trouble}")
        self._hand_out(seat.model)
        self._start(seat)

    def _drop_late_starters(self) -> None:
        deadline = time.monotonic() - START_SECONDS
        for call, seat in list(self._calls.items()):
            if seat.model is None and seat.started < deadline:
                del self._calls[call]
                self._ray.kill(seat.worker)
                self._last_trouble = f"a device on {seat.node} stayed taken"
                note(f"warning: {self._last_trouble}")

    def _position_of(self, seat: Seat) -> int:
        assert seat.position is not None
        return seat.position

    def _store_of(self, seat: Seat) -> Store:
        tuner = self._jobs[self._position_of(seat)].tuner()
        if tuner not in self._stores:
            self._stores[tuner] = open_store(resolve(tuner._settings))
        return self._stores[tuner]


def _reason_of(error: Exception) -> str:
    cause = getattr(error, "cause", None) or error
    return " ".join(str(cause).split())[:200] or type(cause).__name__
