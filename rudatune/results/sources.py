"""The digests of one set, which show what has been edited since a record was written."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

import attrs

from rudatune.results.source_digest import SourceDigest, captured_numbers, digest, source_digest
from rudatune.tunable import AnyTunable, Configured, Family
from rudatune.tunable_set import SetSpec
from rudatune.values.signature.atoms import Getter

HEURISTIC = ""  # its place among the members: no candidate can have this name


@attrs.frozen
class SetSources:
    """The digests of one set. A member is a plain candidate, a space or the heuristic."""

    functions: Mapping[str, SourceDigest]  # by member: of its function, or of a space's `make`
    members: Mapping[str, str]  # the same, with a space's configurations and the heuristic
    reference: SourceDigest  # of the reference and the check together
    check: str  # of the check and the tolerance, and empty for the built-in ones
    # Of all that, without the values that functions capture. Within a process those are no edit:
    # a set that is built on every call may capture that call's arguments.
    digest: str
    code: frozenset[str]  # of the key function and of each candidate, also without those values
    captured: tuple[Getter, ...]  # the numbers in the reference's closure and globals

    def of(self, tunable: AnyTunable) -> str:
        return self._digest_of(tunable).with_captures

    def pair(self, tunable: AnyTunable) -> tuple[str, int]:
        """What a pass of it rests on: digests of the code, and of the captured values (odd)."""
        own, reference = self._digest_of(tunable), self.reference
        captures = int(own.with_captures[:8], 16) ^ int(reference.with_captures[:8], 16)
        return own.of_code[:8] + reference.of_code[:8], captures | 1

    def _digest_of(self, tunable: AnyTunable) -> SourceDigest:
        if tunable.name not in self.functions and isinstance(tunable.fn, Configured):
            return self.functions[tunable.fn.family.name]
        return self.functions[tunable.name]


_by_spec: weakref.WeakKeyDictionary[SetSpec, SetSources] = weakref.WeakKeyDictionary()


def sources_of(spec: SetSpec) -> SetSources:
    if spec not in _by_spec:
        _by_spec[spec] = _read(spec)
    return _by_spec[spec]


def _read(spec: SetSpec) -> SetSources:
    functions, members = {}, {}
    for name, member in spec.members.items():
        if isinstance(member, Family):
            functions[name] = source_digest(member.make)
            parts = zip(functions[name], source_digest(member.space._where), strict=True)
            outline = member.space._outline()
            members[name] = SourceDigest(*(digest([*pair, outline]) for pair in parts))
        else:
            members[name] = functions[name] = source_digest(member.fn)
    candidates = {f"{name}:{each.of_code}" for name, each in functions.items()}
    members[HEURISTIC] = source_digest(spec.heuristic)
    check = SourceDigest("", "")
    if spec.check or spec.tolerance is not None or not spec.checked:
        rule = f"{spec.checked} {None if spec.tolerance is None else float(spec.tolerance)}"
        check = SourceDigest(*(digest([each, rule]) for each in source_digest(spec.check)))
    first = functions[next(iter(spec.members), spec.reference.name)]
    code = sorted(f"{name}:{each.of_code}" for name, each in members.items())
    return SetSources(
        functions=functions,
        reference=SourceDigest(*map(digest, map(list, zip(first, check, strict=True)))),
        captured=captured_numbers(spec.reference.fn),
        members={name: each.with_captures for name, each in members.items()},
        check=check.with_captures,
        digest=digest([*code, check.of_code]),
        code=frozenset({source_digest(spec.key_fn).of_code, *candidates}),
    )
