"""The connection to a Redis or Valkey server, which may be away. No password leaves this file."""

from __future__ import annotations

import functools
import math
import os
import time
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from rudatune.decision import printable
from rudatune.log import log

TIMEOUT_SECONDS = 2.0
RETRY_SECONDS = 30.0  # a server that failed is not tried again for this long


class Unavailable(Exception):
    """The command was not carried out. The warning has been given."""


class Server:
    """Sends commands. The first failure is logged, and kept in `trouble`."""

    def __init__(self, url: str) -> None:
        self._client: Any = None
        self._retry_at = -math.inf
        self._secrets: list[str] = []
        self.name = "the Redis server"
        self.trouble: str | None = None  # the first that there was
        try:
            self._client = self._connect(url)
        except ImportError:
            self._warn("redis-py is not installed; install rudatune with its `redis` extra")
        except (ValueError, TypeError):  # their texts quote parts of the URL
            self._warn(
                "its URL must be redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], with any / ? # or @ "
                "in the password percent-encoded"
            )

    def send(self, *command: object) -> Any:
        """The server's reply. Raises `Unavailable`."""
        if self._client is None or time.monotonic() < self._retry_at:
            raise Unavailable
        import redis

        try:
            return self._client.execute_command(*command)
        except redis.ResponseError as error:  # full or read-only: other commands may still work
            self._warn(str(error))
        except Exception as error:  # an unknown option in the URL shows only now, as a TypeError
            self._retry_at = time.monotonic() + RETRY_SECONDS
            self._warn(str(error) if isinstance(error, redis.RedisError) else type(error).__name__)
        raise Unavailable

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

        return redis.Redis.from_url(
            url,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),  # for a connection gone stale
        )

    def _warn(self, reason: str) -> None:
        if self.trouble is not None:
            return
        for secret in sorted(self._secrets, key=len, reverse=True):
            reason = reason.replace(secret, "***")
        self.trouble = printable(f"cannot use {self.name}: {reason.rstrip('.'):.300}")
        log.warning("%s. Carrying on with the local store.", self.trouble)


@functools.cache
def server_at(url: str) -> Server:
    """One for all of a process's tuners, so that its loss is one warning."""
    return Server(url)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=server_at.cache_clear)
