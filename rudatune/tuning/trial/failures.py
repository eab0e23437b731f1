"""What an error during a trial means."""

from __future__ import annotations

from rudatune.decision import Status
from rudatune.interrupts import is_from_a_signal_handler
from rudatune.store.record import Cause

MAX_REASON_LENGTH = 500


class Disqualified(Exception):
    """A candidate is out of this tuning. It holds no other error, so it keeps no array alive."""

    def __init__(self, status: Status, reason: str, cause: Cause | None = None) -> None:
        super().__init__(reason)
        self.status: Status = status
        self.reason, self.cause = reason[:MAX_REASON_LENGTH], cause


def is_out_of_memory(error: BaseException) -> bool:
    """Each GPU library has an error class of its own for it."""
    return (
        isinstance(error, MemoryError)
        or "OutOfMemory" in type(error).__name__
        or "CUDA_ERROR_OUT_OF_MEMORY" in str(error)
    )


def is_the_callers(error: BaseException) -> bool:
    """Whether an error in the comparison says nothing about the candidate."""
    return is_out_of_memory(error) or is_from_a_signal_handler(error)


def describe_error(error: BaseException) -> str:
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
