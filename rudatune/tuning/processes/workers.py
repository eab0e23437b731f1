"""Running `prepare` calls in this process and, where that saves time, in workers."""

from __future__ import annotations

import functools
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rudatune.store.record import Cause
from rudatune.tuning.processes.child import START_LIMIT_SECONDS, Child, ChildDied
from rudatune.tuning.processes.pickling import pickle_for_child
from rudatune.tuning.trial.failures import Disqualified

Job = Callable[..., object]
RunHere = Callable[[Job], Disqualified | None]
Report = Callable[[str, Disqualified | None], bool]

# A worker imports a compiler before it is of any use, so it needs this much work in sight.
WORK_PER_WORKER_SECONDS = 1.5
EVIDENCE_SECONDS = 0.2  # spent on jobs, before their length is believed
_POLL_SECONDS = 0.05


class Delivery(NamedTuple):
    """A job in a worker returns this to hand over its work. `job(goods)` is then called here."""

    goods: object


class Workers:
    """The calling thread is the first of `count` workers, so a start-up never delays anything.

    Each of the others is a process, served by a thread. None is busy once `run` has returned.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._mutex = threading.RLock()  # entered itself: a `Condition` is not safe from interrupts
        self._changed = threading.Condition(self._mutex)
        self._threads: list[threading.Thread] = []
        self._children: list[Child] = []
        self._queue: deque[tuple[str, Job]] = deque()
        self._own: deque[tuple[str, Job]] = deque()  # those that no other process could do
        self._ended: deque[tuple[str, Disqualified | None]] = deque()
        self._deliveries: deque[Job] = deque()
        self._running = self._starting = self._upcoming = 0
        self._jobs_timed, self._seconds_timed = 0, 0.0
        self._job_started: float | None = None
        self._is_closed = False

    def run(
        self, jobs: Mapping[str, Job], upcoming: int, run_here: RunHere, report: Report
    ) -> None:
        """Run the jobs, the first one here. About `upcoming` more will follow in later calls.

        `report(name, failure)` hears of each as it ends, and returns whether to start any more.
        """
        first, *others = jobs.items()
        with self._mutex:
            self._own.append(first)
            self._queue.extend(others)
            self._upcoming = upcoming
            self._changed.notify_all()
        while len(self._threads) < min(self._count - 1, len(others)):
            serve = functools.partial(self._serve_worker, len(self._threads) + 1)
            thread = threading.Thread(target=serve, name="rudatune worker", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # no more threads may start
                break
            self._threads.append(thread)
        while self._step(run_here, report):
            pass
        if not upcoming:
            self.close()

    def close(self) -> None:
        with self._mutex:
            self._is_closed = True
            self._queue.clear()
            self._changed.notify_all()
        for child in self._children:
            child.close()
        for thread in self._threads:
            thread.join(5)

    def _step(self, run_here: RunHere, report: Report) -> bool:
        while self._ended:
            while self._deliveries:
                run_here(self._deliveries.popleft())  # if it fails, the first run compiles
            if not report(*self._ended.popleft()):
                with self._mutex:
                    self._queue.clear()
        with self._mutex:
            is_idle = not (self._own or self._queue)
            # One that is still starting would do so during timed runs: await it, or end it.
            is_busy = self._running or (self._starting and self._upcoming) or self._ended
            if not is_idle:
                name, job = (self._own or self._queue).popleft()
                self._job_started = started = time.monotonic()
        if is_idle:
            time.sleep(_POLL_SECONDS / 5 if is_busy else 0)
            return bool(is_busy)
        failure = run_here(job)
        with self._mutex:
            self._job_started = None
            self._jobs_timed += 1
            self._seconds_timed += time.monotonic() - started
            self._ended.append((name, failure))
        return True

    def _is_worth_starting(self, worker: int) -> bool:
        """Whether the work in sight, judged by the jobs run here so far, is worth this worker."""
        running = 0 if self._job_started is None else time.monotonic() - self._job_started
        if len(self._queue) < worker or self._seconds_timed + running < EVIDENCE_SECONDS:
            return False
        each = (self._seconds_timed + running) / max(self._jobs_timed + bool(running), 1)
        return each * (len(self._queue) + self._upcoming) >= worker * WORK_PER_WORKER_SECONDS

    def _serve_worker(self, worker: int) -> None:
        while (child := self._start(worker)) is not None:
            try:
                while self._give_a_job(child):
                    pass
                return
            except ChildDied:
                continue

    def _start(self, worker: int) -> Child | None:
        """Waits until the work justifies it. `None` if it never does, or if jobs cannot be sent."""
        with self._mutex:
            while not (self._is_closed or self._is_worth_starting(worker)):
                self._changed.wait(_POLL_SECONDS if self._queue else None)
            if self._is_closed:
                return None
            jobs = [job for _, job in reversed(self._queue)]
            self._starting += 1
        try:
            if (sample := next(filter(None, map(_pickled, jobs)), None)) is None:
                return None
            with self._mutex:
                if self._is_closed:
                    return None
                self._children.append(child := Child())
            child.call(_load, sample, limit=START_LIMIT_SECONDS)  # the imports, with no job held up
            return child
        except (OSError, ChildDied):
            return None
        finally:
            with self._mutex:
                self._starting -= 1
                self._changed.notify_all()

    def _give_a_job(self, child: Child) -> bool:
        with self._mutex:
            self._changed.wait_for(lambda: self._is_closed or self._queue)
            if self._is_closed:
                return False
            name, job = self._queue.popleft()
            self._running += 1
        failure, is_done = None, False
        try:
            reply = (data := _pickled(job)) is not None and child.call(_run, data)
            if isinstance(reply, Delivery):
                self._deliveries.append(functools.partial(job, reply.goods))
            is_done = bool(reply)
        except ChildDied as death:
            # Perhaps it was killed for its memory, so a later process tries again.
            cause = Cause.MEMORY if death.was_killed else None
            failure = Disqualified("failed", f"the process that prepared it {death}", cause)
            is_done = True
            raise
        finally:
            with self._mutex:
                self._running -= 1
                if is_done:
                    self._ended.append((name, failure))
                else:  # the error may be the worker's own, so this process tries it too
                    self._own.append((name, job))
                self._changed.notify_all()
        return True


def _pickled(job: Job) -> bytes | None:
    try:
        return pickle_for_child(job)
    except Exception:
        return None


def _load(data: bytes) -> bool:
    try:
        pickle.loads(data)
    except Exception:
        return False
    return True


def _run(data: bytes) -> bool | Delivery:
    try:
        result = pickle.loads(data)()
    except Exception:
        return False
    return result if isinstance(result, Delivery) else True
