"""Decisions shared through Redis or Valkey, with a copy of each in the local store.

The server's record wins. The copies answer while it is down, and refill it if it restarts empty.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator

from rudatune.log import WarnOnce
from rudatune.store.protocol import Lease, Store
from rudatune.store.record import Address, Damaged, LaterFormat, Record, dumps, loads
from rudatune.store.redis_lease import RedisLease
from rudatune.store.redis_server import Server, Unavailable

_CLEARED = b"cleared"  # stands in for a removed decision, so that no machine's copy restores it
_SCAN_BATCH = 1000

# A copy fills a gap on the server, unless a tuning that is under way is about to.
_OFFER = """
local stored = redis.call('GET', KEYS[1])
if stored or redis.call('EXISTS', KEYS[2]) == 1 then return stored end
redis.call('SET', KEYS[1], ARGV[1])
return ARGV[1]
"""


class RedisStore:
    def __init__(self, server: Server, local: Store) -> None:
        self.server, self._local = server, local
        self._warn = WarnOnce()

    def load(self, address: Address) -> Record | None:
        copy, name = self._local.load(address), _decision_name(address)
        try:
            data = self.server.send("GET", name)
            if data is None and copy is not None:
                data = self.server.send("EVAL", _OFFER, 2, name, _lease_name(address), dumps(copy))
        except Unavailable:
            return copy
        if data is None:
            return None
        if data == _CLEARED:
            if copy is not None:
                self._local.remove(address)
            return None
        record = self._parse(name, data)
        if record is not None and record != copy:
            self._local.save(record)
        return record or copy

    def save(self, record: Record) -> bool:
        is_kept, name = self._local.save(record), _decision_name(record.address)
        try:
            if not _has_later_format(self.server.send("GET", name)):
                self.server.send("SET", name, dumps(record))
                return True
        except Unavailable:
            pass
        return is_kept

    def remove(self, address: Address) -> None:
        self._local.remove(address)
        with contextlib.suppress(Unavailable):
            if not _has_later_format(self.server.send("GET", _decision_name(address))):
                self.server.send("SET", _decision_name(address), _CLEARED)

    def records(self, tuner: str | None = None) -> Iterator[Record]:
        seen = set()
        with contextlib.suppress(Unavailable):
            for name, data in self._scan(tuner):
                if name in seen or data is None:  # a scan may meet a key twice
                    continue
                record = None if data == _CLEARED else self._parse(name, data)
                if record is not None or data == _CLEARED:
                    seen.add(name)
                if record is not None:
                    yield record
        yield from (r for r in self._local.records(tuner) if _decision_name(r.address) not in seen)

    def key_lease(self, address: Address) -> Lease:
        return RedisLease(self.server, _lease_name(address), self._local.key_lease(address))

    def device_lease(self, unit: str) -> Lease:
        return self._local.device_lease(unit)

    def _scan(self, tuner: str | None) -> Iterator[tuple[str, bytes | None]]:
        pattern = f"rudatune:decision:{'*' if tuner is None else _tuner_digest(tuner)}:*"
        cursor = None
        while cursor != 0:
            batch = "MATCH", pattern, "COUNT", _SCAN_BATCH
            cursor, names = self.server.send("SCAN", cursor or 0, *batch)
            values = self.server.send("MGET", *names) if names else []
            yield from zip((name.decode(errors="replace") for name in names), values, strict=True)

    def _parse(self, name: str, data: bytes) -> Record | None:
        try:
            record = loads(data)
            if _decision_name(record.address) != name:
                raise Damaged("it holds another key's decision")
        except (Damaged, LaterFormat) as error:
            self._warn("damage", f"ignoring {name} on {self.server.name}: {error}")
            return None
        return record


def _decision_name(address: Address) -> str:
    return f"rudatune:decision:{_tuner_digest(address.tuner)}:{address.digest}"


def _lease_name(address: Address) -> str:
    return f"rudatune:lease:{address.digest}"


def _tuner_digest(tuner: str) -> str:
    return hashlib.sha256(tuner.encode(errors="surrogatepass")).hexdigest()[:16]


def _has_later_format(data: bytes | None) -> bool:
    try:
        loads(data or b"")
    except ValueError as error:
        return isinstance(error, LaterFormat)
    return False
