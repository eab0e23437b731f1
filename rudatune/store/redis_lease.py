"""A lease held as a Redis key, which expires soon after its holder stops renewing it."""

from __future__ import annotations

import contextlib
import os
import threading

from rudatune.store.protocol import Lease
from rudatune.store.redis_server import Server, Unavailable

LIFE_SECONDS = 10.0
RENEWALS_PER_LIFE = 5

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
        self._renewer: tuple[threading.Thread, threading.Event] | None = None

    def acquire(self) -> bool:
        if not self._local.acquire():
            return False
        try:
            is_taken = self._take_or_renew()
        except Unavailable:
            return True
        if not is_taken:
            self._local.release()
        elif self._renewer is None:
            # From a thread, since one compile can take longer than a lease lives.
            stop = threading.Event()
            thread = threading.Thread(target=self._renew, args=(stop,), daemon=True)
            self._renewer = thread, stop
            thread.start()
        return is_taken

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
        if self._renewer is not None and self._process == os.getpid():
            (thread, stop), self._renewer = self._renewer, None
            stop.set()
            thread.join()
            with contextlib.suppress(Unavailable):
                self._server.send("EVAL", _RELEASE, 1, self._name, self._token)
        self._local.release()

    def _take_or_renew(self) -> bool:
        arguments = self._token, f":{self._heartbeats}", round(1000 * LIFE_SECONDS)
        return bool(self._server.send("EVAL", _TAKE_OR_RENEW, 1, self._name, *arguments))

    def _renew(self, stop: threading.Event) -> None:
        while not stop.wait(LIFE_SECONDS / RENEWALS_PER_LIFE):
            with contextlib.suppress(Unavailable):
                self._take_or_renew()
