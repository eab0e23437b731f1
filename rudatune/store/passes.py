"""The calls on which one candidate has agreed with the reference."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

VALUES_TO_VARY = 8  # with an odd one among them
EVEN_VALUES_TO_VARY = 32  # and then only over the multiples of their common power of two
MAX_ROWS, MAX_GROUPS = 64, 32


@attrs.frozen(slots=False, kw_only=True)
class PassGroup:
    """Calls whose signatures have one template. A row is the values that filled it in."""

    code: str  # a digest of the candidate, the reference and the check
    template: str
    constant: tuple[int, ...] = ()  # the arrays that held one value throughout
    copy_orders: tuple[tuple[int, ...] | None, ...] = ()  # if the result has to be copied
    rows: tuple[tuple[int, ...], ...] = ()

    @functools.cached_property
    def steps(self) -> list[int]:
        """For each value: it varies freely over the multiples of this. 0 if it does not vary."""
        steps = []
        for column in map(set, zip(*self.rows, strict=False)):
            bits = functools.reduce(operator.or_, column)
            needed = VALUES_TO_VARY if bits & 1 else EVEN_VALUES_TO_VARY
            steps.append(bits & -bits if len(column) >= needed else 0)
        return steps

    def covers(self, values: Sequence[int]) -> bool:
        pairs = enumerate(zip(values, self.steps, strict=False))
        fixed = [at for at, (value, step) in pairs if not step or value % step]
        rows = (row for row in self.rows if len(row) == len(values))
        return any(all(row[at] == values[at] for at in fixed) for row in rows)


Passes = tuple[PassGroup, ...]


def with_group(passes: Iterable[PassGroup], new: PassGroup) -> Passes:
    """The oldest rows and groups make room for it."""
    others, identity = [], (new.code, new.template, new.constant)
    for group in passes:
        if (group.code, group.template, group.constant) != identity:
            others.append(group)
            continue
        rows = tuple(dict.fromkeys(group.rows + new.rows))[-MAX_ROWS:]
        new = attrs.evolve(new, rows=rows, copy_orders=new.copy_orders or group.copy_orders)
    return (*others, new)[-MAX_GROUPS:]


def group_to_json(group: PassGroup) -> dict[str, Any]:
    """A row is one string, so that an indented file stays short."""
    return {
        "code": group.code,
        "template": group.template,
        **({"constant": list(group.constant)} if group.constant else {}),
        **({"copy_orders": list(group.copy_orders)} if group.copy_orders else {}),
        "rows": [" ".join(map(str, row)) for row in group.rows],
    }


def group_from_json(entry: Any) -> PassGroup:
    """Raises `AttributeError`, `KeyError`, `TypeError` or `ValueError`."""
    orders = entry.get("copy_orders", ())
    if any(order is not None and sorted(order) != [*range(len(order))] for order in orders):
        raise ValueError("an order of axes is no permutation")
    return PassGroup(
        code=str(entry["code"]),
        template=str(entry["template"]),
        constant=tuple(map(operator.index, entry.get("constant", ()))),
        copy_orders=tuple(order if order is None else tuple(map(int, order)) for order in orders),
        rows=tuple(tuple(map(int, row.split())) for row in entry["rows"][:MAX_ROWS]),
    )
