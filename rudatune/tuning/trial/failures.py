"""What an error during a trial means, and what may be stored about it."""

from __future__ import annotations

import errno
import re
import traceback
from pathlib import PurePath

from rudatune.decision import Status, Trial
from rudatune.interrupts import is_from_a_signal_handler
from rudatune.results.evidence import Verdict
from rudatune.store.record import Cause

MAX_REASON_LENGTH = 500

# Most libraries have no class for it, only these words in a `RuntimeError`.
_OUT_OF_MEMORY = re.compile(
    r"out.?of.?memory|(can't|cannot|could not|failed to|unable to) allocate|not enough memory"
    r"|insufficient memory|alloc(ation)?.failed|bad_alloc|resource.exhausted|MemoryAllocation",
    re.IGNORECASE,
)


class Disqualified(Exception):
    """A candidate is out of this tuning. It holds no other error, so it keeps no array alive.

    `reason` is stored and exported, so it holds none of the caller's values. `detail` may, and is
    for warnings and errors.
    """

    def __init__(
        self, status: Status, reason: str, cause: Cause | None = None, detail: str = ""
    ) -> None:
        super().__init__(reason)
        self.status: Status = status
        self.reason, self.cause = reason[:MAX_REASON_LENGTH], cause
        self.detail = (detail or reason)[:MAX_REASON_LENGTH]

    def verdict(self, name: str) -> Verdict:
        return Verdict(Trial(name, self.status, None, self.reason), self.cause)

    def without_traceback(self, note: str = "") -> Disqualified:
        return Disqualified(self.status, self.reason + note, self.cause, self.detail + note)


class ReferenceRaised(Exception):
    """The reference raised `error`, which is the answer to the call."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class ContextLost(Exception):
    """A trial faulted, and the device cannot be used again. `verdicts` names the candidate."""

    def __init__(self, name: str, failure: Disqualified) -> None:
        self.verdicts = {name: failure.verdict(name)}


class NotTunable(Exception):
    """The call has to run untuned. `topic` is what to warn once about, or `None` for no warning."""

    def __init__(self, reason: str, topic: object = None) -> None:
        super().__init__(reason)
        self.topic = topic


class NotRepeatable(NotTunable):
    """The call's own inputs cannot be used for trials, though an `input_fn` may give some."""


class ChangesState(NotTunable):
    """The reference changed something that is not copied. A cache that it fills may yet settle."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    if _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}"):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def is_the_callers(error: BaseException) -> bool:
    """Whether an error in the comparison says nothing about the candidate."""
    return is_out_of_memory(error) or is_from_a_signal_handler(error)


def describe_error(error: BaseException) -> str:
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def place_of_error(error: BaseException) -> str:
    """Its type, and where it was raised. The message may quote the caller's data."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        place = f" in {code.co_name} ({PurePath(code.co_filename).name}, line {line})"
    return type(error).__name__ + place


def written_words(refusal: BaseException) -> str:
    """A refusal's message, with "…" for whatever does not stand in the code that refused."""
    message, literals = str(refusal), set()
    frames = [frame for frame, _ in traceback.walk_tb(refusal.__traceback__)]
    if not frames or frames[-1].f_globals.get("__name__", "").startswith("rudatune."):
        return message  # ours quote only shapes and dtypes
    for frame in frames:
        named = map(frame.f_globals.get, filter(str.isupper, frame.f_code.co_names))
        literals |= {each for each in [*frame.f_code.co_consts, *named] if isinstance(each, str)}
    if message in literals:
        return message
    kept = sorted((each for each in literals if len(each) > 2), key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, kept)) or '$^'})", message)
    return "".join(piece if at % 2 else "…" * bool(piece) for at, piece in enumerate(pieces))
