"""One stored decision, and its form as JSON. docs/results.md describes the format."""

from __future__ import annotations

import enum
import hashlib
import json
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, get_args

import attrs

from rudatune.decision import Status, Trial
from rudatune.store.key_format import canonical_json, hash_strings
from rudatune.store.passes import Passes, group_from_json, group_to_json

FORMAT = 1
MAX_DOCUMENT_BYTES = 256 << 20
FIRST_RUN_ONLY = "timed on its first run only"  # a trial's reason
LONG_COMPILE_SECONDS = 0.05  # a shorter one is not recorded
_SECOND_LOOK = ("constant", "disturbed", "confirmed", "settled")  # written only if they are set


class Damaged(ValueError):
    """The text is not a document of this format."""


class LaterFormat(ValueError):
    """A later release wrote the document."""


class Cause(enum.Enum):
    """Why a trial did not pass, where the tuner acts on it. `Trial.reason` is only for people."""

    CONTEXT_LOST = "context lost"  # it faulted, and the device could not be used again
    ISOLATED_RUN = "isolated run"  # it crashed, hung or wrote out of bounds in a child process
    MEMORY = "memory"  # it ran out, which it may not do another time
    INCOMPARABLE = "incomparable"  # there is no telling whether it is right
    UNDECIDED = "undecided"  # rounding or a tie may explain its mismatch, so other inputs must tell


# Records of release 0.1.0 have no `cause`. Their reasons begin with these words.
_CAUSES_BY_PREFIX = {"lost the device": Cause.CONTEXT_LOST, "its isolated run": Cause.ISOLATED_RUN}


class Address(NamedTuple):
    """What a decision belongs to."""

    tuner: str
    version: str
    set_name: str
    hardware: str
    key: str  # canonical JSON

    @property
    def digest(self) -> str:
        return hashlib.sha256(canonical_json(self).encode()).hexdigest()[:32]


@attrs.frozen(kw_only=True)
class Record:
    """All that is known about one key, also of candidates that today's set lacks."""

    address: Address
    key_text: str
    arch: str
    toolchain: str
    # Who may answer, the winner first. It is empty if the only trial lost the CUDA context.
    ranking: tuple[str, ...]
    trials: tuple[Trial, ...] = ()
    reference: str = ""
    finished: bool = True
    pinned: bool = False
    shortlisted: bool = False  # only the candidates that other keys spoke for were raced
    # Digests. `sources`: of each candidate whose trial stands. `members`: of each candidate,
    # space and heuristic that the tuning took into account.
    sources: Mapping[str, str] = attrs.field(factory=dict)
    members: Mapping[str, str] = attrs.field(factory=dict)
    check: str = ""  # of the check and the tolerance; empty for the built-in ones
    causes: Mapping[str, Cause] = attrs.field(factory=dict)  # by candidate
    compile_seconds: Mapping[str, float] = attrs.field(factory=dict)  # of those that took long
    passed: Mapping[str, Passes] = attrs.field(factory=dict)  # by candidate
    constant: tuple[int, ...] = ()  # the arrays that held one value throughout every race
    disturbed: bool = False  # the process waited for a core during the race
    confirmed: tuple[str, ...] = ()  # the rivals that a much later race found no faster
    settled: bool = False  # that holds for all that matter, so it is raced no more
    # Release 0.1 named the host's own hardware, even in a process that could use only part of it.
    exact_hardware: bool = False

    def with_hashed_strings(self) -> Record:
        """Release 0.1 stored every string of a key in clear."""
        key, key_text = hash_strings(self.address.key, self.key_text)
        if key == self.address.key:
            return self
        return attrs.evolve(self, address=self.address._replace(key=key), key_text=key_text)

    def to_be_tried_again(self, names: Collection[str]) -> Record:
        """It still answers where nothing is tuned, but a tuning will repeat these trials."""
        void = set(names) - self.unsafe_names
        sources = {name: digest for name, digest in self.sources.items() if name not in void}
        return attrs.evolve(self, sources=sources, members={}, confirmed=(), settled=False)

    @property
    def precedence(self) -> tuple[bool, bool]:
        """In a merge, a record does not replace one for which this is greater."""
        return self.pinned, self.finished and self.winner is not None

    @property
    def winner(self) -> str | None:
        return self.ranking[0] if self.ranking else None

    @property
    def broken_names(self) -> set[str]:
        """The candidates that were wrong or failed, and so are predicted for no other key."""
        return {trial.name for trial in self.trials if trial.status in ("failed", "wrong")}

    @property
    def unsafe_names(self) -> set[str]:
        """The candidates that must never run in a caller's process."""
        unsafe = (Cause.CONTEXT_LOST, Cause.ISOLATED_RUN)
        return {name for name, cause in self.causes.items() if cause in unsafe}


def to_json(record: Record) -> dict[str, Any]:
    address = record.address
    passed = {name: list(map(group_to_json, groups)) for name, groups in record.passed.items()}
    return {
        "tuner": address.tuner,
        "version": address.version,
        "set": address.set_name,
        "hardware": address.hardware,
        **({"exact_hardware": True} if record.exact_hardware else {}),
        "arch": record.arch,
        "toolchain": record.toolchain,
        "key": json.loads(address.key),
        "key_text": record.key_text,
        "ranking": list(record.ranking),
        "reference": record.reference,
        "finished": record.finished,
        "pinned": record.pinned,
        **({"shortlisted": True} if record.shortlisted else {}),
        "trials": [
            attrs.asdict(trial)
            | {"source": record.sources.get(trial.name)}
            | ({"cause": cause.value} if (cause := record.causes.get(trial.name)) else {})
            | ({"compile_seconds": s} if (s := record.compile_seconds.get(trial.name)) else {})
            for trial in record.trials
        ],
        "members": dict(sorted(record.members.items())),
        **({"check": record.check} if record.check else {}),
        **({"passed": passed} if passed else {}),
        **{name: value for name in _SECOND_LOOK if (value := getattr(record, name))},
    }


def from_json(document: Any) -> Record:
    """The record in a parsed document. Raises `Damaged`."""
    entries = field_of(document, "trials", list)
    trials = tuple(map(_trial_from_json, entries))
    members = field_of(document, "members", dict)
    ranking = field_of(document, "ranking", list)
    if not all(isinstance(text, str) for text in [*ranking, *members.values()]):
        raise Damaged("'ranking' and 'members' must hold strings")
    try:
        key = canonical_json(document["key"])
    except (KeyError, ValueError, RecursionError):
        raise Damaged("'key' is missing or is no key") from None
    tuner, version, set_name, hardware = (
        field_of(document, name, str) for name in ("tuner", "version", "set", "hardware")
    )
    record = Record(
        address=Address(tuner, version, set_name, hardware, key),
        key_text=field_of(document, "key_text", str),
        arch=field_of(document, "arch", str),
        toolchain=field_of(document, "toolchain", str),
        ranking=tuple(ranking),
        trials=trials,
        reference=field_of(document, "reference", str),
        finished=field_of(document, "finished", bool),
        pinned=field_of(document, "pinned", bool),
        shortlisted=document.get("shortlisted") is True,
        exact_hardware=document.get("exact_hardware") is True,
        compile_seconds={
            e["name"]: _seconds_of(e, "compile_seconds") for e in entries if "compile_seconds" in e
        },
        sources={e["name"]: field_of(e, "source", str) for e in entries if e.get("source")},
        members=members,
        check=field_of(document, "check", str) if "check" in document else "",
        passed=_passes_from_json(document.get("passed", {})),
        constant=_list_of(document, "constant", int),
        disturbed=document.get("disturbed") is True,
        confirmed=_list_of(document, "confirmed", str),
        settled=document.get("settled") is True,
        causes={entry["name"]: cause for entry in entries if (cause := _cause_of(entry))},
    )
    if "doubt" in document:  # release 0.1 wrote these verdicts, and meant to repeat them
        return record.to_be_tried_again(_list_of(document["doubt"], "candidates", str))
    return record


def dumps(record: Record) -> bytes:
    return (json.dumps({"format": FORMAT, **to_json(record)}, indent=1) + "\n").encode()


def loads(data: bytes) -> Record:
    """Raises `Damaged` or `LaterFormat`."""
    return from_json(parse_document(data))


def parse_document(data: bytes) -> dict[str, Any]:
    """The JSON object in `data`, once its format number shows that this release can read it."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise Damaged(f"it is larger than {MAX_DOCUMENT_BYTES >> 20} MB")
    try:
        document = json.loads(data)  # in UTF-8, UTF-16 or UTF-32
    except (ValueError, RecursionError) as error:
        raise Damaged(f"it is not JSON ({error})") from None
    version = field_of(document, "format", int)
    if version > FORMAT:
        raise LaterFormat(f"it has format {version}, and this release reads up to {FORMAT}")
    if version < 1:
        raise Damaged(f"there is no format {version}")
    return dict(document)


def _trial_from_json(entry: Any) -> Trial:
    status = field_of(entry, "status", str)
    if status not in get_args(Status):
        raise Damaged(f"{status!r} is no status of a trial")
    seconds = _seconds_of(entry, "seconds") if status == "ok" else None
    return Trial(field_of(entry, "name", str), status, seconds, field_of(entry, "reason", str))


def _seconds_of(trial: dict[str, Any], name: str) -> Any:
    seconds: Any = trial.get(name)
    if type(seconds) not in (int, float) or not 0 <= seconds < math.ldexp(1, 64):
        raise Damaged(f"an 'ok' trial needs its {name!r}")
    return seconds


def _passes_from_json(entry: Any) -> dict[str, Passes]:
    try:
        return {name: tuple(map(group_from_json, groups)) for name, groups in entry.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise Damaged("'passed' is not a list of passes for each candidate") from None


def _list_of(document: Any, name: str, kind: type) -> tuple[Any, ...]:
    is_absent = isinstance(document, dict) and name not in document
    items = () if is_absent else tuple(field_of(document, name, list))
    if not all(type(item) is kind for item in items):
        raise Damaged(f"{name!r} must hold values of type {kind.__name__}")
    return items


def _cause_of(trial: dict[str, Any]) -> Cause | None:
    if "cause" in trial:
        return next((cause for cause in Cause if cause.value == trial["cause"]), None)
    if trial["status"] not in ("failed", "wrong"):
        return None
    by_prefix = _CAUSES_BY_PREFIX.items()
    return next((cause for words, cause in by_prefix if trial["reason"].startswith(words)), None)


def field_of(document: Any, name: str, kind: type) -> Any:
    if not isinstance(document, dict):
        raise Damaged(f"expected an object with {name!r}, found {type(document).__name__}")
    if type(document.get(name)) is not kind:
        raise Damaged(f"{name!r} is missing or is no {kind.__name__}")
    return document[name]
