"""Split PTX text into functions, declarations and statements. No meaning is given to them here."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from rudatune.emulator.ptx.formats import DTYPES
from rudatune.emulator.reports import Unsupported

# These directives end at the line's end, not at a semicolon.
_IGNORED = re.compile(
    r"//.*|/\*[\s\S]*?\*/|\.(?:loc|file|version|target|address_size)[ \t].*"
    r"|\.section\s+\.debug\w+\s*\{[^}]*\}"
)
_TOP_LEVEL = re.compile(r"\s*([^;{=]*(?:=[^;]*)?)([;{])")
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.S)
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+\s*:(?!:)|[^;]+;)")
_VARIABLE = re.compile(
    r"\.(?P<space>shared|local|global|const|param)\s+(?:\.attribute\(\.managed\)\s+)?"
    r"(?:\.align\s+(?P<align>\d+)\s+)?\.(?P<type>\w+)\s+"
    r"(?:\.ptr\s*(?:\.(?!align)\w+\s*)?(?:\.align\s+\d+\s+)?)?"
    r"(?P<name>[\w$]+)\s*(?:\[(?P<count>\d*)\])?\s*(?:=\s*\{?(?P<values>[^}]*)\}?)?\s*$"
)
_OPERAND = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,])+")


@attrs.frozen
class Variable:
    """A declaration of a variable or a parameter."""

    space: str
    name: str
    type: str
    align: int
    size: int  # in bytes; 0 for dynamic shared memory
    values: tuple[str, ...] = ()


class Statement(NamedTuple):
    """A brace, a label with its colon, or a declaration or instruction without its semicolon."""

    line: int
    text: str


@attrs.frozen
class Function:
    """A kernel (`.entry`) or a device function (`.func`), as written."""

    name: str
    is_kernel: bool
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    max_threads: tuple[int, ...]  # .maxntid, or ()
    required_threads: tuple[int, ...]  # .reqntid, or ()
    body: tuple[Statement, ...]


@attrs.frozen
class ParsedModule:
    """The top-level declarations of a PTX text."""

    sm: int
    variables: tuple[Variable, ...]
    functions: dict[str, Function]


def parse(text: str) -> ParsedModule:
    target = re.search(r"\.target\s+sm_(\d+)", text)
    if target is None:
        raise Unsupported("this is not PTX: it has no .target")
    # Line breaks stay, so that a report gives the line of the original.
    text = _IGNORED.sub(lambda match: "\n" * match[0].count("\n"), text.replace("\0", ""))
    variables, functions, position = [], {}, 0
    while item := _TOP_LEVEL.match(text, position):
        position = item.end()
        header = _HEADER.search(item[1])
        if item[2] == "{":
            if header is None:
                raise Unsupported(f"cannot read `{item[1][:80]}`")
            body = []
            for statement, end in _read_body(text, position):
                body.append(statement)
                position = end
            functions[header[3]] = _make_function(header, body[:-1])
        elif header is None and not item[1].startswith(".pragma"):
            variables.append(parse_variable(item[1]))
    return ParsedModule(int(target[1]), tuple(variables), functions)


def source_location(text: str, line: int) -> tuple[str, int] | None:
    """The file and line that a line of PTX was compiled from, if the PTX has line information."""
    for earlier in reversed(text.split("\n")[:line]):
        if found := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", earlier):
            file = re.search(rf'\.file\s+{found[1]}\s+"((?:[^"\\]|\\.)*)"', text)
            if file is None or found[2] == "0":  # line 0 is code that the compiler made up
                return None
            # The name is a C string, with octal escapes for the bytes outside ASCII.
            name = file[1].encode().decode("unicode_escape").encode("latin-1")
            return os.fsdecode(name), int(found[2])
        if re.search(r"\.(entry|func)\b", earlier):
            break
    return None


def parse_variable(text: str) -> Variable:
    found = _VARIABLE.search(text)
    if found is None or found["type"] not in DTYPES:
        raise Unsupported(f"cannot read the declaration `{' '.join(text.split())[:80]}`")
    itemsize = DTYPES[found["type"]].itemsize
    values = tuple(split_operands(found["values"] or ""))
    count = 1 if found["count"] is None else int(found["count"] or len(values))
    align = int(found["align"] or itemsize)
    return Variable(found["space"], found["name"], found["type"], align, itemsize * count, values)


def split_operands(text: str) -> list[str]:
    """Split at the commas outside any brackets."""
    return _OPERAND.findall("".join(text.split()))


def elements(operand: str) -> list[str]:
    """The members of a bracketed list. A lone operand is a list of one."""
    return split_operands(operand[1:-1]) if operand[0] in "{([" else [operand]


def parse_number(text: str) -> int:
    """An integer, or the bits of a float that is written in hexadecimal."""
    try:
        if text[:2] in ("0f", "0F", "0d", "0D"):
            return int(text[2:], 16)
        return int(text.removesuffix("U"), 0)
    except ValueError:
        raise Unsupported(f"the operand `{text}` is not modelled") from None


def _read_body(text: str, position: int) -> Iterator[tuple[Statement, int]]:
    """Each statement up to and including the closing brace, with the position after it."""
    depth, line, counted = 1, 1, 0
    while depth:
        found = _STATEMENT.match(text, position)
        if found is None:
            raise Unsupported(f"the function around line {line} does not end")
        position = found.end()
        line += text.count("\n", counted, found.start(1))
        counted = found.start(1)
        depth += (found[1] == "{") - (found[1] == "}")
        yield Statement(line, " ".join(found[1].removesuffix(";").split())), position


def _make_function(header: re.Match[str], body: list[Statement]) -> Function:
    kind, results, name, parameters, directives = header.groups(default="")
    if "cluster" in directives:
        raise Unsupported(f"{name} uses thread block clusters, which are not modelled")

    def threads(directive: str) -> tuple[int, ...]:
        found = re.search(rf"\.{directive}\s+([\d\s,]+)", directives)
        return (*map(int, found[1].split(",")), 1, 1)[:3] if found else ()

    def variables(text: str) -> tuple[Variable, ...]:
        return tuple(parse_variable(part) for part in text.split(",") if part.strip())

    return Function(
        name,
        kind == "entry",
        variables(results),
        variables(parameters),
        threads("maxntid"),
        threads("reqntid"),
        tuple(body),
    )
