"""The package's logger, and warnings that are given only once."""

from __future__ import annotations

import logging

from rudatune.decision import printable

log = logging.getLogger("rudatune")


class WarnOnce:
    """Logs the first message on each topic as a warning, and later ones at level `DEBUG`.

    Control characters are spelled out, since messages quote users' keys, names and paths.
    """

    def __init__(self) -> None:
        self._topics: set[object] = set()

    def __call__(self, topic: object, message: str) -> None:
        level = logging.DEBUG if topic in self._topics else logging.WARNING
        self._topics.add(topic)
        log.log(level, "%s", printable(message))

    def __contains__(self, topic: object) -> bool:
        return topic in self._topics
