"""From the named fields of a row or an object to a problem."""

from __future__ import annotations

import difflib
import functools
import itertools
import re
from collections.abc import Collection, Iterable
from typing import Any

from rudatune.kernels.tasks import ConvProblem
from rudatune.log import log
from rudatune.offline.problems.entries import MAX_FIELDS, MAX_PROBLEMS, BadLine, Entry, GemmProblem
from rudatune.offline.problems.spelling import (
    dtype_named,
    flag,
    operations_named,
    per_axis,
    whole_number,
)
from rudatune.ops import ConvOptions

CONV_FIELDS = ("in_channels", "out_channels", "in_spatial", "kernel")
GEMM_FIELDS = ("m", "n", "k")

_ONLY_FOR_CONVS = (*CONV_FIELDS, "stride", "padding", "dilation", "groups", "out_spatial")
_ONLY_FOR_GEMMS = (*GEMM_FIELDS, "trans_a", "trans_b")
_KNOWN = (*_ONLY_FOR_CONVS, *_ONLY_FOR_GEMMS, "name", "op", "dtype", "batch")
_MOST_NAMED = 20  # in a warning
_SPELLINGS = {name.replace("_", ""): name for name in _KNOWN} | {
    "batchsize": "batch",
    "kernelsize": "kernel",
    "strides": "stride",
    "pad": "padding",
    "dilations": "dilation",
    "group": "groups",
    "operation": "op",
    "pass": "op",
    "transposea": "trans_a",
    "transposeb": "trans_b",
}


@functools.lru_cache(maxsize=4 * MAX_FIELDS)
def field_named(heading: str) -> str | None:
    """Letter case, spaces and punctuation do not count. `None` is a field of the user's own."""
    return _SPELLINGS.get(re.sub(r"[\W_]+", "", heading[:100].lower()))


def names_a_problem(fields: Collection[str | None]) -> bool:
    return any(all(name in fields for name in kind) for kind in (CONV_FIELDS, GEMM_FIELDS))


def entry_of(
    pairs: Iterable[tuple[str, Any]], line: int, position: int, ignored: dict[str, None]
) -> Entry:
    """Raises `BadLine`. A problem with no name is named by its `position` in the list.

    The headings of the values that it does not use are added to `ignored`.
    """
    try:
        if position > MAX_PROBLEMS:
            raise ValueError(f"a file may list {MAX_PROBLEMS:,} problems; split it")
        fields = _known_fields(pairs, ignored)
        is_conv = any(name in fields for name in CONV_FIELDS)
        if missing := [n for n in (CONV_FIELDS if is_conv else GEMM_FIELDS) if n not in fields]:
            raise ValueError(
                f"there is no {missing[0]}: a convolution needs {', '.join(CONV_FIELDS)}, "
                "and a GEMM needs m, n, k"
            )
        others = _ONLY_FOR_GEMMS if is_conv else _ONLY_FOR_CONVS
        ignored |= {name: None for name in others if name in fields}
        named = operations_named(str(fields.get("op", "all")))
        operations = tuple(name for name in named if (name != "matmul") == is_conv)
        if not operations:
            raise ValueError(f"op is {named[0]}, which does not fit the other fields")
        return Entry(
            name=str(fields.get("name", f"problem {position}")).strip(),
            problem=_convolution(fields) if is_conv else _gemm(fields),
            operations=operations,
            dtype=dtype_named(str(fields["dtype"])) if "dtype" in fields else None,
        )
    except ValueError as error:
        raise BadLine(line, error) from None


def _known_fields(pairs: Iterable[tuple[str, Any]], ignored: dict[str, None]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for number, (heading, value) in enumerate(pairs):
        if number == MAX_FIELDS:
            raise ValueError(f"it has more than {MAX_FIELDS} fields")
        is_blank = value is None or (isinstance(value, str) and not value.strip())
        if (name := field_named(heading)) is None:
            if not is_blank:
                ignored[heading] = None
        elif is_blank and name == "batch":
            fields.setdefault(name, "")  # fine for a GEMM, but a convolution's was left out
        elif not is_blank:
            if name in fields and fields[name] != value:
                raise ValueError(f"{name} is given twice, with different values")
            fields[name] = value
    return fields


def warn_of_ignored(headings: Collection[str]) -> None:
    """One warning for a file, since any of these fields may have been meant to count."""
    named = []
    for heading in itertools.islice(headings, _MOST_NAMED):
        word = heading[:100].strip().lower()
        meant = ["batch"] if word == "b" else difflib.get_close_matches(word, _KNOWN, 1, 0.8)
        hint = f" (did you mean {meant[0]}?)" if meant and word not in _KNOWN else ""
        named.append(f"{heading[:100]!r}{hint}" if word else "a column with no heading")
    if len(headings) > len(named):
        named.append(f"{len(headings) - len(named):,} more")
    if named:
        log.warning("ignoring %s", ", ".join(named))


def _gemm(fields: dict[str, Any]) -> GemmProblem:
    batch = 1 if fields.get("batch", "") == "" else whole_number(fields["batch"], "batch")
    return GemmProblem(
        m=whole_number(fields["m"], "m"),
        n=whole_number(fields["n"], "n"),
        k=whole_number(fields["k"], "k"),
        trans_a=flag(fields.get("trans_a", False), "trans_a"),
        trans_b=flag(fields.get("trans_b", False), "trans_b"),
        batch=batch if batch > 1 else None,
    )


def _convolution(fields: dict[str, Any]) -> ConvProblem:
    sizes = [per_axis(fields[name], name) for name in ("in_spatial", "kernel")]
    axes = next((len(given) for given in sizes if isinstance(given, list)), 1)
    if not 1 <= axes <= 3:
        raise ValueError(f"a convolution has one to three spatial axes, not {axes}")

    def along_axes(name: str, default: int = 1) -> list[Any]:
        given = per_axis(fields.get(name, default), name)
        if isinstance(given, list) and len(given) != axes:
            raise ValueError(f"{name} needs one entry for each of {axes} axes, not {given!r:.60}")
        return given if isinstance(given, list) else [given] * axes

    def numbers(name: str) -> tuple[int, ...]:
        return tuple(whole_number(each, name) for each in along_axes(name))

    problem = ConvProblem(
        batch=whole_number(fields.get("batch", 1), "batch"),
        in_channels=whole_number(fields["in_channels"], "in_channels"),
        out_channels=whole_number(fields["out_channels"], "out_channels"),
        in_spatial=numbers("in_spatial"),
        kernel=numbers("kernel"),
        stride=numbers("stride"),
        padding=tuple(map(_padding, along_axes("padding", 0))),
        dilation=numbers("dilation"),
        groups=whole_number(fields.get("groups", 1), "groups"),
    )
    ConvOptions(problem.stride, problem.padding, problem.dilation, problem.groups)  # their limits
    if problem.in_channels % problem.groups or problem.out_channels % problem.groups:
        raise ValueError(
            f"{problem.in_channels} and {problem.out_channels} channels do not both split into "
            f"{problem.groups} groups"
        )
    if min(problem.out_spatial) < 1:
        raise ValueError("the kernel is larger than the padded input")
    if "out_spatial" in fields and numbers("out_spatial") != problem.out_spatial:
        raise ValueError(
            f"out_spatial is {list(numbers('out_spatial'))}, but the other fields give "
            f"{list(problem.out_spatial)}"
        )
    return problem


def _padding(given: Any) -> tuple[int, int]:
    pair = given if isinstance(given, list) else [given, given]
    if len(pair) != 2:
        raise ValueError(f"an axis's padding is a number or [before, after], not {given!r:.60}")
    return whole_number(pair[0], "padding", 0), whole_number(pair[1], "padding", 0)
