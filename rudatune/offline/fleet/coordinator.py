"""Handing out jobs: one at a time per device, and each once per hardware model."""

from __future__ import annotations

import functools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from rudatune.decision import printable
from rudatune.log import log
from rudatune.offline.jobs import Job
from rudatune.offline.tuning import JobResult, JobResults
from rudatune.settings import resolve
from rudatune.store.choose import open_store
from rudatune.store.protocol import Store
from rudatune.store.record import Address, Record

MAX_ATTEMPTS = 3  # a job during which this many workers die is given up
START_SECONDS = 300.0  # for a worker to get its device, which another program may hold
NEW_NODES_SECONDS = 2.0  # between looks at the list of nodes


@attrs.define(eq=False)
class Slot:
    """One device of the cluster, and the worker beside it."""

    node: str
    start: Callable[[], Any]  # returns a new worker's handle
    worker: Any = None
    started: float = 0.0
    model: str | None = None  # known once the worker has answered
    position: int = 0  # of its latest job
    address: Address | None = None  # of the key that it is tuning


class Coordinator:
    """Hands jobs to workers. Only it writes to the store, so workers need not reach that."""

    def __init__(self, ray: Any, jobs: Sequence[Job], *, force: bool, widen: bool) -> None:
        self._ray, self._jobs, self._force, self._widen = ray, jobs, force, widen
        self._queues: dict[str, deque[int]] = {}  # by model
        self._idle: dict[str, list[Slot]] = {}
        self._calls: dict[Any, Slot] = {}
        self._duplicates: dict[Address, list[int]] = {}  # jobs whose key another job is tuning
        self._results: dict[Address, JobResult] = {}
        self._faulted: set[Address] = set()  # whose stored record names a candidate to skip
        self._attempts: Counter[tuple[str, int]] = Counter()
        self._open_store = functools.cache(open_store)
        self._last_trouble = "the cluster has no such device"

    def run(self, new_slots: Callable[[], Iterable[Slot]]) -> JobResults:
        """`new_slots()` gives the devices that have joined the cluster since its last call."""
        slots, looked_at = list[Slot](), -math.inf
        try:
            while True:
                if not self._calls or time.monotonic() - looked_at >= NEW_NODES_SECONDS:
                    for slot in new_slots():
                        slots.append(slot)
                        self._start(slot)
                    looked_at = time.monotonic()
                if not self._calls:
                    break
                ready, _ = self._ray.wait(list(self._calls), timeout=1.0)
                for call in ready:
                    yield from self._take_answer(call)
                self._drop_late_starters()
        finally:
            for slot in slots:
                if slot.worker is not None:
                    self._ray.kill(slot.worker)
        if not self._queues:
            raise RuntimeError(f"no worker could start: {self._last_trouble}")
        for model, queue in self._queues.items():
            for position in queue:
                yield position, JobResult(error=f"no worker is left on {model}")

    def _start(self, slot: Slot) -> None:
        slot.worker, slot.started = slot.start(), time.monotonic()
        slot.model = slot.address = None
        self._calls[slot.worker.model.remote(self._jobs[0])] = slot

    def _take_answer(self, call: Any) -> JobResults:
        slot = self._calls.pop(call)
        try:
            answer = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            yield from self._replace(slot, _reason_of(error))
            return
        if slot.model is None:
            slot.model = answer
            self._queues.setdefault(answer, deque(range(len(self._jobs))))
        elif slot.address is not None and answer[0].is_device_lost:
            if (record := answer[1]) is not None and self._store_of(slot).save(record):
                self._faulted.add(slot.address)
            yield from self._replace(slot, _one_line(answer[0].error))
            return
        elif slot.address is not None:
            yield from self._finish(slot, *answer)
        elif isinstance(answer, JobResult):
            yield slot.position, answer
        elif answer in self._results:
            yield slot.position, attrs.evolve(self._results[answer], was_tuned=False)
        elif answer in self._duplicates:
            self._duplicates[answer].append(slot.position)
        else:
            slot.address, self._duplicates[answer] = answer, []
            stored = self._store_of(slot).load(answer)  # even to force: it may replace a pin it saw
            if self._force and answer not in self._faulted:
                stored = None
            self._calls[slot.worker.tune.remote(stored, self._widen)] = slot
            return
        slot.address = None
        self._idle.setdefault(str(slot.model), []).append(slot)
        self._hand_out(str(slot.model))

    def _finish(self, slot: Slot, result: JobResult, record: Record | None) -> JobResults:
        assert slot.address is not None
        if record is not None and result.was_tuned and not self._store_of(slot).save(record):
            result = JobResult(error="it was tuned, but the result could not be stored")
        self._results[slot.address] = result
        yield slot.position, result
        for position in self._duplicates.pop(slot.address):
            yield position, attrs.evolve(result, was_tuned=False)

    def _hand_out(self, model: str) -> None:
        queue, idle = self._queues[model], self._idle.get(model, [])
        while queue and idle:
            slot = idle.pop()
            slot.position = queue.popleft()
            self._calls[slot.worker.open.remote(self._jobs[slot.position])] = slot

    def _replace(self, slot: Slot, trouble: str) -> JobResults:
        """Put a lost worker's job back, and try a new worker in its slot."""
        self._ray.kill(slot.worker)
        self._last_trouble = trouble
        if slot.model is None:
            log.warning("no worker can start on %s: %s", slot.node, trouble)
            return
        position, queue = slot.position, self._queues[slot.model]
        lost = f"lost a worker on {slot.node}, at {self._jobs[position].name}"
        log.warning("%s: %s", printable(lost), trouble)
        if slot.address is not None:
            queue.extend(self._duplicates.pop(slot.address))
        self._attempts[slot.model, position] += 1
        if self._attempts[slot.model, position] < MAX_ATTEMPTS:
            queue.appendleft(position)
        else:
            yield position, JobResult(error=f"{MAX_ATTEMPTS} workers died on it: {trouble}")
        self._hand_out(slot.model)
        self._start(slot)

    def _drop_late_starters(self) -> None:
        deadline = time.monotonic() - START_SECONDS
        for call, slot in list(self._calls.items()):
            if slot.model is None and slot.started < deadline:
                del self._calls[call]
                self._ray.kill(slot.worker)
                self._last_trouble = f"a device on {slot.node} stayed taken"
                log.warning("%s", printable(self._last_trouble))

    def _store_of(self, slot: Slot) -> Store:
        return self._open_store(resolve(self._jobs[slot.position].tuner()._settings))


def _reason_of(error: Exception) -> str:
    cause = getattr(error, "cause", None) or error
    return _one_line(str(cause)) or type(cause).__name__


def _one_line(text: str) -> str:
    return printable(" ".join(text.split())[:200])
