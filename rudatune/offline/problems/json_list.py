"""Problems as JSON: a list of objects, an object that holds such lists, or an object a line."""

from __future__ import annotations

import bisect
import json
import json.decoder
import json.scanner
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rudatune.offline.problems.entries import MAX_PROBLEMS, BadLine, Entry
from rudatune.offline.problems.fields import entry_of, field_named, names_a_problem, warn_of_ignored

_SPACE = re.compile(r"\s*")


class _Object(NamedTuple):
    pairs: list[tuple[str, Any]]
    line: int

    def __repr__(self) -> str:
        return "{...}"


def read_json_list(text: str) -> list[Entry]:
    if text.count("{") > 2 * MAX_PROBLEMS:  # parsing them all would take a minute
        raise ValueError(f"a file may list {MAX_PROBLEMS:,} problems; split it")
    ignored: dict[str, None] = {}
    values = json_values(text, _decoder_with_lines(text))
    found = (each for value, line in values for each in _problems_in(value, line, ignored))
    entries = [entry_of(each.pairs, each.line, n, ignored) for n, each in enumerate(found, start=1)]
    warn_of_ignored(ignored)
    return entries


def _decoder_with_lines(text: str) -> Any:
    """It gives each object as an `_Object`."""
    line_starts = [0, *(match.end() for match in re.finditer("\n", text))]

    def parse_object(place: tuple[str, int], *rest: Any) -> tuple[_Object, int]:
        pairs, end = json.decoder.JSONObject(place, *rest)  # type: ignore[attr-defined]
        return _Object(pairs, bisect.bisect(line_starts, place[1] - 1)), end

    # Only the scanner that is written in Python tells where an object starts.
    decoder: Any = json.JSONDecoder(object_pairs_hook=list)
    decoder.parse_object = parse_object
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder


def json_values(text: str, decoder: Any) -> Iterator[tuple[Any, int]]:
    """Each value at the top level, with its line."""
    position, start, line = 0, 0, 1
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise BadLine(error.lineno, f"not JSON at column {error.colno}: {error.msg}") from None
        except RecursionError:
            raise BadLine(line, "the JSON is nested too deeply") from None
        except ValueError:
            raise BadLine(line, "the JSON holds a number that is too long") from None
        yield value, line


def _problems_in(value: Any, line: int, ignored: dict[str, None]) -> Iterator[_Object]:
    if isinstance(value, _Object):
        lists = [part for _, part in value.pairs if _is_list_of_objects(part)]
        is_problem = names_a_problem({field_named(name) for name, _ in value.pairs})
        if lists and not is_problem:
            ignored |= {name: None for name, part in value.pairs if not _is_list_of_objects(part)}
            value = [each for part in lists for each in part]
        else:
            value = [value]
    if not isinstance(value, list):
        raise BadLine(line, f"expected a list of problems, not {value!r:.60}")
    for position, item in enumerate(value, start=1):
        if not isinstance(item, _Object):
            raise ValueError(f"item {position}, after line {line}, is no object: {item!r:.60}")
        line = item.line
        yield item


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, _Object) for item in value)
