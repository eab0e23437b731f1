"""The walk through a reference's variables, which is not repeated while none of them is rebound.

A library's function may lead to hundreds of others. Walking them takes milliseconds, and each check
would do it twice. The garbage collector lists what they all refer to in one call.
"""

from __future__ import annotations

import functools
import gc
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from rudatune.tuning.effects.reach import Reach, is_a_wrapper
from rudatune.values.objects import is_ours
from rudatune.values.registry import IMMUTABLE
from rudatune.values.trees import Node

# A shorter walk is quick enough, and a longer one would keep a large container alive.
KEPT_LENGTHS = range(50, 5000)
MOST_KEPT = 16

_CODE = FunctionType | ModuleType | type


class _Walk(NamedTuple):
    reach: Reach  # as the walk left it
    nodes: list[Node]  # they keep their values alive, so that no others take those ids
    data: list[Node]  # those that are not code
    holders: list[Any]  # the objects, namespaces and cells that the nodes were read from
    state: object


_kept: dict[int, _Walk] = {}  # by the id of the reference's function


def walk_reference(fn: object, passed_over: set[int]) -> tuple[Reach, list[Node]]:
    """A `Reach` to go on with, and the values other than code that `fn` leads to.

    It does not look into the values whose ids are `passed_over`.
    """
    kept = _kept.get(id(fn))
    is_current = kept and _state_of(kept.holders, kept.data) == kept.state
    if kept and is_current and passed_over.isdisjoint(id(node.value) for node in kept.nodes):
        return kept.reach.continued(passed_over), kept.data
    _kept.pop(id(fn), None)
    reach = Reach(passed_over)
    nodes = list(reach.of_reference(fn))
    data = [node for node in nodes if not isinstance(node.value, _CODE)]
    is_whole = passed_over.isdisjoint(id(node.value) for node in nodes)
    if len(nodes) in KEPT_LENGTHS and is_whole and all(map(_holds_only_references, data)):
        if len(_kept) >= MOST_KEPT:
            _kept.clear()
        holders = _holders_of(nodes)
        _kept[id(fn)] = _Walk(
            reach.continued(set()), nodes, data, holders, _state_of(holders, data)
        )
    return reach, data


def _holds_only_references(node: Node) -> bool:
    """Then it changes only if one of those does, and it keeps no array or set alive."""
    if type(node.value) in (dict, list, tuple):
        return node.parts is None or len(node.parts) == len(node.value)
    is_plain_wrapper = is_a_wrapper(node.value) and not is_ours(type(node.value))
    return is_plain_wrapper or isinstance(node.value, IMMUTABLE)


def _holders_of(nodes: list[Node]) -> list[Any]:
    """A wrapper counts only by its attributes and keywords, since it may also hold a cache."""
    opened = [n.value for n in nodes if n.parts is not None or isinstance(n.value, ModuleType)]
    found: list[Any] = [each for each in opened if isinstance(each, _CODE | dict | list)]
    found += [base for each in found if isinstance(each, type) for base in each.__mro__]
    found += [each for each in gc.get_referents(*found) if type(each) in (dict, tuple)]
    found += [vars(each) for each in opened if type(getattr(each, "__dict__", None)) is dict]
    found += [each.keywords for each in opened if isinstance(each, functools.partial)]
    tuples = [each for each in found if type(each) is tuple]
    found += [item for each in tuples for item in each if type(item) is CellType]
    return list({id(each): each for each in found}.values())


def _state_of(holders: list[Any], data: list[Node]) -> object:
    """The collector's list shows neither a dict's keys, nor where one list ends."""
    keys = [list(node.value) for node in data if type(node.value) is dict]
    lengths = [len(node.value) for node in data if type(node.value) is list]
    return list(map(id, gc.get_referents(*holders))), [[*map(id, each)] for each in keys], lengths
