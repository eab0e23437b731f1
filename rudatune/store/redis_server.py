"""The connection to a Redis or Valkey server, which may be away. No password leaves this file."""

from __future__ import annotations

import _thread
import contextlib
import functools
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from rudatune.decision import printable
from rudatune.interrupts import is_from_a_signal_handler
from rudatune.log import log

TIMEOUT_SECONDS = 2.0
RETRY_SECONDS = 30.0  # the longest that callers leave out a server that failed
PAUSE_SECONDS = 8.0  # a silence of up to this long is taken for a pause, and not for a loss
FIRST_PROBE_SECONDS, SLOWEST_PROBE_SECONDS = 0.25, 4.0


class Unavailable(Exception):
    """The command may not have been carried out. The warning has been given."""


class Server:
    """Sends commands. After a failure, a thread probes the server until it works again.

    So callers wait for a silent server only once, and yet use it as soon as it is back.

    Attributes:
        trouble: The latest failure, in words. Only the first is logged.
        connections: How many were opened. A new one may follow a restart, and so a loss of data.
        on_recovery: What the thread calls once the server answers, until no command of it fails.
    """

    def __init__(self, url: str) -> None:
        self.name = "the Redis server"
        self.trouble: str | None = None
        self.connections = 0
        self.on_recovery: list[Callable[[], object]] = []
        self._url, self._secrets = url, list[str]()
        self._client: Any = None
        self._retry_at = -math.inf
        self._silent_since: float | None = None
        self._failures = 0
        self._probing_process: int | None = None  # a forked child does not inherit the thread
        try:
            self._client = self._connect(url)
        except ImportError:
            self._warn("redis-py is not installed; install rudatune with its `redis` extra")
        except (ValueError, TypeError):  # their texts quote parts of the URL
            self._warn(
                "its URL must be redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], with any / ? # or @ "
                "in the password percent-encoded"
            )

    @property
    def is_paused(self) -> bool:
        """Whether it has gone silent only lately, as during a snapshot or a failover."""
        since = self._silent_since
        return since is not None and time.monotonic() - since < PAUSE_SECONDS

    def send(self, *command: object) -> Any:
        """The server's reply. The command may be sent twice. Raises `Unavailable`."""
        if time.monotonic() < self._retry_at:
            self._start_probing()
            raise Unavailable
        return self._send(command)

    def answers(self) -> bool:
        """Ask now, even if it has just failed."""
        with contextlib.suppress(Unavailable):
            return bool(self._send(("PING",)))
        return False

    def close(self) -> None:
        """Stop using the server, and probing it."""
        self._client = None

    def _send(self, command: tuple[object, ...]) -> Any:
        if (client := self._client) is None:
            raise Unavailable
        import redis

        started = time.monotonic()
        try:
            try:
                reply = _execute(client, command)
            except (redis.ConnectionError, redis.ResponseError) as error:
                # After a failover our connections lead to a replica, but its name to the primary.
                is_replica = "replica" in str(error).lower() or "MASTER" in str(error)
                if isinstance(error, redis.ResponseError) and not is_replica:
                    raise
                client.connection_pool.disconnect(inuse_connections=False)
                reply = _execute(client, command)
        except BaseException as error:
            failures = (redis.RedisError, TypeError, ValueError)  # a URL's bad option shows now
            if isinstance(error, failures) and not is_from_a_signal_handler(error):
                self._note_failure(error, started)
                raise Unavailable from None
            self._client = self._connect(self._url)  # the next command might get this one's reply
            raise
        self._retry_at, self._silent_since = -math.inf, None
        return reply

    def _note_failure(self, error: Exception, started: float) -> None:
        import redis

        now, is_silent = time.monotonic(), isinstance(error, redis.TimeoutError)
        self._silent_since = (self._silent_since or started) if is_silent else None
        if isinstance(error, redis.ResponseError):  # full or read-only: it can still be read
            self._retry_at = -math.inf
        else:  # a refused connection costs little, and so is soon tried again
            self._retry_at = now + RETRY_SECONDS * min((now - started) / TIMEOUT_SECONDS, 1)
        self._failures += 1
        self._warn(str(error) if isinstance(error, redis.RedisError) else type(error).__name__)
        self._start_probing()

    def _start_probing(self) -> None:
        if self._probing_process != os.getpid():
            self._probing_process = os.getpid()
            if not start_daemon(self._probe):
                self._probing_process = None

    def _probe(self) -> None:
        delay, failures = FIRST_PROBE_SECONDS, -1
        try:
            while failures != self._failures and self._client is not None:
                time.sleep(FIRST_PROBE_SECONDS if self.is_paused else delay)
                delay, failures = min(2 * delay, SLOWEST_PROBE_SECONDS), self._failures
                for catch_up in self.on_recovery if self.answers() else ():
                    catch_up()
        finally:
            self._probing_process = None

    def _connect(self, url: str) -> Any:
        parts = urlsplit(url)
        # A bare / in a password ends the host early, and the rest would be taken for the host.
        if "@" in parts.path + parts.fragment or ("@" in parts.query and "=" not in parts.query):
            raise ValueError
        if not parts.hostname or not (parts.path.strip("/") or "0").isdigit():
            raise ValueError
        port = parts.port or 6379
        if "@" not in parts.query:
            self.name = f"{parts.scheme}://{parts.hostname}:{port}{parts.path}"
        given = [parts.password, parts.username, *parse_qs(parts.query).get("password", [])]
        self._secrets = [form for text in given if text for form in (text, unquote(text))]

        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        client = redis.Redis.from_url(
            url,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
            redis_connect_func=self._on_connect,
        )
        client.connection_pool.connection_kwargs["decode_responses"] = (
            False  # whatever the URL says
        )
        return client

    def _on_connect(self, connection: Any) -> None:
        connection.on_connect()
        self.connections += 1

    def _warn(self, reason: str) -> None:
        for secret in sorted(self._secrets, key=len, reverse=True):
            reason = reason.replace(secret, "***")
        is_first = self.trouble is None
        self.trouble = printable(f"cannot use {self.name}: {reason.rstrip('.'):.300}")
        if is_first:
            log.warning("%s. Carrying on with the local store.", self.trouble)


def _execute(client: Any, command: tuple[object, ...]) -> Any:
    """redis-py takes any `OSError` for the socket's, also that of a caller's alarm."""
    handled = sys.exception()  # by the caller, and so not part of this failure
    try:
        return client.execute_command(*command)
    except Exception as error:
        cause = error.__context__
        while cause is not None and cause is not handled:
            if is_from_a_signal_handler(cause):
                raise cause from None
            cause = cause.__context__
        raise


def start_daemon(function: Callable[[], None]) -> bool:
    """Whether a thread could start. An interrupt can leave `Thread.start` half done."""
    with contextlib.suppress(RuntimeError):
        return bool(_thread.start_new_thread(function, ()))
    return False


@functools.cache
def server_at(url: str) -> Server:
    """One for all of a process's tuners, so that its loss is one warning."""
    return Server(url)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=server_at.cache_clear)
