"""Find races on shared memory, and uses of data that is still in flight.

Each access leaves a stamp: a logical time, plus the thread that made it. Time moves at each
synchronisation. Each warp has a vector clock, which says up to what time it has seen the accesses
of every other agent. Two accesses race if one writes and the later cannot have seen the earlier.
Agents are the block's warps, and one copy engine for each mbarrier.

`wgmma` and TMA use shared memory through the async proxy, and see an ordinary write only if a
`fence.proxy.async` lies between the two. So a clock has a second part, which says up to what time
each warp's writes are known to be fenced. Barriers pass on both parts alike.

Clocks are kept for warps, not threads: when one lane synchronises, its whole warp is taken to
have done so.
"""

from typing import NoReturn

import numpy as np

from rudatune.emulator.machine.lanes import Lanes
from rudatune.emulator.ptx.formats import Array

_WARPS, _AGENTS = 32, 64  # at most, in a block
CLOCK_SIZE = _AGENTS + _WARPS
_FIRST_ENGINE = 1024  # engines are numbered as threads that no block can have
_TICK = 2048  # leaves room in a stamp for the thread
_THREAD_MASK = _TICK - 1
_IN_FLIGHT = 1 << 60  # a time that no clock reaches


class RaceChecker:
    """The last write and the last reads of each cell of a batch's shared memory."""

    def __init__(self, batch: Lanes, shared_bytes: int) -> None:
        self._batch = batch
        self._granularity = batch.launch.kernel.narrowest_store
        self._shift = self._granularity.bit_length() - 1
        self._warps = batch.threads // 32  # in a block
        self._now = _TICK
        # A stamp of 0 is no access, and every clock starts past it.
        self._clocks = np.ones((batch.size // 32, CLOCK_SIZE), np.int64)
        self._clock_row = (batch.lanes >> 5) * CLOCK_SIZE
        self._writes = np.zeros(shared_bytes // self._granularity, np.int64)
        self._reads = np.zeros((self._writes.size, self._warps), np.int64)  # the last of each warp

    # Accesses

    def read(self, lanes: Array, offsets: Array, width: int, whole_warp: bool = False) -> None:
        lanes, cells = self._cells(lanes, offsets, width)
        if whole_warp:
            self.sync_warps(lanes >> 5 if lanes.size < self._batch.size else slice(None))
        threads = self._batch.thread.take(lanes)
        self._check_writes(lanes, threads, cells, "reads")
        self._reads.put(cells * self._warps + (threads >> 5), threads + self._now)
        if whole_warp:
            self.sync_warps(lanes >> 5 if lanes.size < self._batch.size else slice(None))

    def write(
        self, lanes: Array, offsets: Array, old: Array, new: Array, whole_warp: bool = False
    ) -> None:
        width = new.itemsize
        if whole_warp:
            self.sync_warps(lanes >> 5)
        changes = np.repeat(_differ(old, new), max(1, width // self._granularity))
        lanes, cells = self._cells(lanes, offsets, width)
        threads = self._batch.thread.take(lanes)
        self._check_writes(lanes, threads, cells, "writes", changes)
        self._check_reads(lanes, threads, cells)
        self._writes.put(cells, threads + self._now)

    def check_same_address(
        self, lanes: Array, offsets: Array, stored: Array, wanted: Array
    ) -> None:
        """Lanes of one store may share an address only if they agree on the value."""
        if (overwritten := _differ(stored, wanted)).any():
            first = overwritten.argmax()
            other = lanes[(offsets == offsets[first]) & ~overwritten][0]
            self._race(lanes[first], "writes", "writes too", self._batch.thread[other])

    def atomic(self, lanes: Array, offsets: Array, width: int) -> None:
        """Atomics do not race each other, so they leave no stamp."""
        lanes, cells = self._cells(lanes, offsets, width)
        self._check_writes(lanes, self._batch.thread.take(lanes), cells, "updates")

    def start_write(
        self, lanes: Array, offsets: Array, width: int, *, async_proxy: bool = False
    ) -> Array:
        """An asynchronous copy is issued. Returns its cells, for `finish_write`."""
        lanes, cells = self._cells(lanes, offsets, width)
        threads = self._batch.thread.take(lanes)
        self._check_writes(lanes, threads, cells, "starts a copy into")
        self._check_reads(lanes, threads, cells)
        if async_proxy:
            self._check_fenced(lanes[0], cells, "this bulk copy overwrites")
        self._writes.put(cells, threads + _IN_FLIGHT)
        return cells

    def finish_write(self, lanes: Array, offsets: Array, width: int) -> None:
        lanes, cells = self._cells(lanes, offsets, width)
        self._writes.put(cells, self._batch.thread.take(lanes) + self._now)

    def finish_engine_write(self, cells: Array, engine: int, clock: Array) -> None:
        """A bulk copy completes. Only warps that acquire `clock` may use its data."""
        thread = _FIRST_ENGINE + engine % 32 * 32
        self._writes.put(cells, thread + self._now)
        self._now += _TICK
        clock[thread >> 5] = self._now

    def start_read(self, lane: int, offsets: Array, width: int) -> Array:
        """This lane issues a read through the async proxy. Returns its slots, for `finish_read`."""
        self.sync_warps(np.array([lane >> 5]))
        lanes, cells = self._cells(np.full(offsets.size, lane), offsets, width)
        threads = self._batch.thread.take(lanes)
        self._check_writes(lanes, threads, cells, "reads")
        self._check_fenced(lane, cells, "this wgmma reads")
        slots = cells * self._warps + (threads >> 5)
        self._reads.put(slots, threads + _IN_FLIGHT)
        return np.asarray(slots)

    def finish_read(self, lane: int, slots: Array) -> None:
        self._reads.put(slots, self._batch.thread[lane] + self._now)
        self.sync_warps(np.array([lane >> 5]))

    # Synchronisation. Warps are numbered through the whole batch.

    def sync_warps(self, warps: Array | slice) -> None:
        """The lanes of each of these warps have seen each other's accesses."""
        self._now += _TICK
        rows = np.arange(len(self._clocks))[warps]
        self._clocks[rows, rows % self._warps] = self._now

    def sync_blocks(self) -> None:
        """Every thread has passed a barrier."""
        self.sync_warps(slice(None))
        clocks = self._clocks.reshape(-1, self._warps, CLOCK_SIZE)
        clocks[:] = clocks.max(axis=1, keepdims=True)

    def fence_async_proxy(self, warps: Array) -> None:
        """The writes that these warps have made or seen become visible to the async proxy."""
        self._now += _TICK
        self._clocks[warps, _AGENTS:] = np.maximum(
            self._clocks[warps, _AGENTS:], self._clocks[warps, :_WARPS]
        )
        self._clocks[warps, _AGENTS + warps % self._warps] = self._now

    def release(self, warps: Array) -> Array:
        """The clocks that these warps hand to whoever waits for them."""
        self.sync_warps(warps)
        return np.asarray(self._clocks[warps])

    def acquire(self, warps: Array, clocks: Array) -> None:
        self._clocks[warps] = np.maximum(self._clocks[warps], clocks)

    def _cells(self, lanes: Array, offsets: Array, width: int) -> tuple[Array, Array]:
        cells = offsets >> self._shift
        count = width // self._granularity
        if count <= 1:
            return lanes, cells
        return lanes.repeat(count), (cells[:, None] + np.arange(count)).ravel()

    def _check_writes(
        self, lanes: Array, threads: Array, cells: Array, verb: str, changes: Array | None = None
    ) -> None:
        stamps = self._writes.take(cells)
        writers = stamps & _THREAD_MASK
        unseen = stamps >= self._clocks.take(self._clock_row.take(lanes) + (writers >> 5))
        if not unseen.any():
            return
        in_flight = stamps >= _IN_FLIGHT
        if in_flight.any():
            first = in_flight.argmax()
            detail = (
                f"this thread {verb} shared memory that an asynchronous copy by thread "
                f"{writers[first]} is still filling"
            )
            self._batch.fail("missing wait", detail, lanes[first])
        unseen &= writers != threads
        if changes is not None:  # writing the same value again is harmless in any order
            unseen &= changes
        if unseen.any():
            first = unseen.argmax()
            self._race(lanes[first], verb, "wrote", writers[first])

    def _check_reads(self, lanes: Array, threads: Array, cells: Array) -> None:
        stamps = self._reads.take(cells, axis=0)
        unseen = stamps >= self._clocks[:, : self._warps].take(lanes >> 5, axis=0)
        if not unseen.any():
            return
        unseen &= ((stamps & _THREAD_MASK) != threads[:, None]) | (stamps >= _IN_FLIGHT)
        if unseen.any():
            first, warp = np.argwhere(unseen)[0]
            if stamps[first, warp] >= _IN_FLIGHT:
                detail = "this thread writes shared memory that is still being read asynchronously"
                self._batch.fail("missing wait", detail, lanes[first])
            self._race(lanes[first], "writes", "read", stamps[first, warp] & _THREAD_MASK)

    def _check_fenced(self, lane: int, cells: Array, access: str) -> None:
        stamps = self._writes.take(cells)
        writers = stamps & _THREAD_MASK
        fenced_until = self._clocks[lane >> 5, _AGENTS:].take(writers >> 5, mode="clip")
        unfenced = (writers < _FIRST_ENGINE) & (stamps >= fenced_until)
        if unfenced.any():
            detail = (
                f"{access} shared memory that thread {writers[unfenced.argmax()]} wrote, "
                "with no fence.proxy.async between them"
            )
            self._batch.fail("missing fence", detail, lane)

    def _race(self, lane: int, verb: str, other_verb: str, other: int) -> NoReturn:
        if other >= _FIRST_ENGINE:
            detail = f"this thread {verb} the data of a bulk copy without waiting on its mbarrier"
            self._batch.fail("missing wait", detail, lane)
        detail = (
            f"this thread {verb} shared memory that thread {other} {other_verb}, "
            "with no barrier between them"
        )
        self._batch.fail("race", detail, lane)


def _differ(left: Array, right: Array) -> Array:
    if left.itemsize <= 8:
        return np.asarray(left != right)
    unequal = left.view(np.uint64) != right.view(np.uint64)
    return np.asarray(unequal.reshape(left.size, -1).any(axis=1))
