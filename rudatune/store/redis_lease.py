"""A lease held as a Redis key, which expires soon after its holder stops renewing it."""

from __future__ import annotations

import contextlib
import os
import threading

from rudatune.store.protocol import Lease
from rudatune.store.redis_server import Server, Unavailable, start_daemon
from rudatune.wakeup import Wakeup

LIFE_SECONDS = 10.0
RENEWALS_PER_LIFE = 5
RETRIES_PER_LIFE = 40

# The value is the holder's token and then a count of its heartbeats, for those who wait to watch.
_TAKE_OR_RENEW = """
local holder = redis.call('GET', KEYS[1])
if holder and string.sub(holder, 1, #ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1] .. ARGV[2], 'PX', ARGV[3])
return 1
"""
_RELEASE = """
local holder = redis.call('GET', KEYS[1])
if holder and string.sub(holder, 1, #ARGV[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end
"""


class RedisLease:
    """The local lease is taken too: it is all that is left if the server goes away."""

    def __init__(self, server: Server, name: str, local: Lease) -> None:
        self._server, self._name, self._local = server, name, local
        self._token = os.urandom(16).hex()
        self._process = os.getpid()
        self._heartbeats = 0
        self._is_anothers = False  # at the server's last answer
        self._stop: Wakeup | None = None  # there while the key may be ours
        self._sending = threading.Lock()  # so that no renewal follows the release

    def acquire(self) -> bool:
        if not self._local.acquire():
            return False
        self._stop = stop = Wakeup()
        try:
            self._is_anothers = not self._take_or_renew()
        except Unavailable:  # through a pause, go on waiting for a holder that was seen
            self._is_anothers &= self._server.is_paused
        if self._is_anothers:
            self._stop = None
            self._local.release()
            return False
        start_daemon(lambda: self._renew(stop))  # one compile can take longer than a lease lives
        return True

    def heartbeat(self) -> None:
        self._heartbeats += 1
        self._local.heartbeat()

    def progress(self) -> object:
        try:
            return self._server.send("GET", self._name), self._local.progress()
        except Unavailable:
            return self._local.progress()

    def release(self) -> None:
        # A forked child must not free what its parent holds.
        if self._stop is not None and self._process == os.getpid():
            with self._sending, contextlib.suppress(Unavailable):
                self._stop.set()
                self._server.send("EVAL", _RELEASE, 1, self._name, self._token)
            self._stop = None
        self._local.release()

    def _take_or_renew(self) -> bool:
        arguments = self._token, f":{self._heartbeats}", round(1000 * LIFE_SECONDS)
        return bool(self._server.send("EVAL", _TAKE_OR_RENEW, 1, self._name, *arguments))

    def _renew(self, stop: Wakeup) -> None:
        per_life = RENEWALS_PER_LIFE
        while not stop.wait(LIFE_SECONDS / per_life):
            per_life = RETRIES_PER_LIFE
            with self._sending, contextlib.suppress(Unavailable):
                if stop.wait(0):
                    return
                self._take_or_renew()
                per_life = RENEWALS_PER_LIFE
