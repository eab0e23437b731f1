"""The callers of one key by signature, and a function written out to find and run one."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rudatune.errors import Unsupported
from rudatune.generated_code import compile_function
from rudatune.interrupts import is_from_a_signal_handler
from rudatune.tuner.hit.answer import MISS, Caller, Inputs
from rudatune.tuner.schedule import NEVER, Countdown, put_within
from rudatune.values.signature import atoms
from rudatune.values.signature.atoms import Atoms, Getter, Role

Hit = Callable[[Inputs, object], Any]

MAX_SIGNATURES = 4096  # of one table
MAX_UNROLLED_ARRAYS = 5
MAX_MASKS = 4

# A call whose inputs are of other types than this was written for fails in the first block.
_HIT = """
last = None, None, None, None
def hit(inputs, stream):
    nonlocal last
    try:
        {unpacking}
        signature = {signature}
        seen, fn, countdown, caller = last
        if signature != seen:
            seen, fn, countdown, caller = last = plain[signature]
    except KeyError:
        fn = None
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        if _rt_is_from_a_signal_handler(error):
            raise
        fn = signature = None
    if fn is None:
        return otherwise(signature, inputs, stream)
    countdown.left = left = countdown.left - 1
    if left < 0 and not countdown.is_put_off():
        return _rt_MISS
    try:
        return fn({arguments})
    except _rt_Unsupported as refusal:
        reason = str(refusal)
    return caller.runners_up.run(inputs, reason)
return hit
"""
_NAMES = {
    "MISS": MISS,
    "Unsupported": Unsupported,
    "is_from_a_signal_handler": is_from_a_signal_handler,
    "read": atoms.read,
    "overlaps": atoms.overlaps,
    "torch_state": atoms.torch_state,
    "torch_settings": atoms.torch_settings,
}


class SignatureTable:
    """With `captured` as `None`, only PyTorch's settings tell its calls apart."""

    def __init__(self, captured: Sequence[Getter] | None) -> None:
        self._captured = captured
        self._plain: dict[Atoms, tuple[Any, ...]] = {}  # what the written-out function reads
        self._callers: dict[object, Caller] = {}  # the others, also by masked signature
        self._masks: dict[object, Callable[[Atoms], Any]] = {}  # each drops the atoms that may vary

    def add(self, signature: Atoms, caller: Caller, *, may_vary: bool = True) -> None:
        """A function from `make_hit` remembers its latest entry, so make one anew after this."""
        answer = caller.answer
        self._plain.pop(signature, None)
        self._callers.pop(signature, None)
        if caller.is_plain:
            entry = signature, caller.fn, answer.countdown or Countdown(NEVER), caller
            put_within(self._plain, signature, entry, MAX_SIGNATURES)
        else:
            put_within(self._callers, signature, caller, MAX_SIGNATURES)
        if answer.free_places and may_vary:
            kept = (at for at in range(len(signature)) if at not in answer.free_places)
            name = len(signature), answer.free_places
            mask: Callable[[Atoms], Any] = operator.itemgetter(*kept)
            put_within(self._masks, name, mask, MAX_MASKS)
            put_within(self._callers, (name, mask(signature)), caller, MAX_SIGNATURES)

    def find_plain(self, signature: Atoms) -> Caller | None:
        entry = self._plain.get(signature)
        return entry[-1] if entry else None

    def find(self, signature: Atoms) -> Caller | None:
        if (caller := self._callers.get(signature)) is not None:
            return caller
        name: Any
        for name, mask in tuple(self._masks.items()):
            if name[0] == len(signature) and (caller := self._callers.get((name, mask(signature)))):
                return caller
        return None

    def make_hit(self, inputs: Inputs, *, only_these_types: bool = False) -> Hit:
        """It is quickest for inputs of these types."""
        types = None if self._captured is None else tuple(map(type, inputs))
        captured = self._captured or ()
        otherwise = self._with_callers if only_these_types else self._otherwise
        hit: Hit = _hit_maker(types, len(captured))(self._plain, otherwise, *captured)
        return hit

    def _with_callers(self, signature: Atoms | None, inputs: Inputs, stream: object) -> Any:
        caller = None if signature is None else self._callers.get(signature)
        return MISS if caller is None else caller.hit(inputs, stream)

    def _otherwise(self, signature: Atoms | None, inputs: Inputs, stream: object) -> Any:
        if signature is None or (caller := self.find(signature)) is None:
            if self._captured is None or type(inputs) is not tuple:
                return MISS
            try:
                signature = atoms.read([*inputs, *(get() for get in self._captured)])[0]
                caller = self.find_plain(signature) or self.find(signature)
            except (TypeError, RuntimeError) as error:  # a tracer's tensors have no address
                if is_from_a_signal_handler(error):
                    raise
                return MISS
        return MISS if caller is None else caller.hit(inputs, stream)


@functools.lru_cache(maxsize=256)
def _hit_maker(types: tuple[type, ...] | None, captured_count: int) -> Callable[..., Hit]:
    getters = [f"get{number}" for number in range(captured_count)]
    captured = "".join(f"{get}(), " for get in getters)
    parts = {"unpacking": "pass", "arguments": "*inputs"}
    if types is None:
        parts["signature"] = "_rt_torch_settings()"
    elif (unrolled := _unrolled(types, getters)) is None:
        parts["signature"] = f"_rt_read((*inputs, {captured}))[0]"
    else:
        names = "".join(f"v{number}, " for number in range(len(types)))
        parts = {"unpacking": f"({names}) = inputs", "arguments": names, "signature": unrolled}
    return compile_function(", ".join(["plain, otherwise", *getters]), _HIT.format(**parts), _NAMES)


def _unrolled(types: tuple[type, ...], getters: list[str]) -> str | None:
    """Source text for what `atoms.read` gives, if the inputs are only arrays and scalars."""
    roles = {f"v{number}": atoms.role_of(cls) for number, cls in enumerate(types)}
    arrays = [name for name, role in roles.items() if role in (Role.NUMPY, Role.TENSOR)]
    if len(roles) > atoms.MOST_UNROLLED or not atoms.UNROLLED.keys() >= set(roles.values()):
        return None
    text = "".join(f"type({v}), {atoms.UNROLLED[role].format(v)}, " for v, role in roles.items())
    text += "".join(f"type(number := {get}()), number, " for get in getters)
    overlaps = f"_rt_overlaps({', '.join(arrays)})" if len(arrays) > 1 else "()"
    are_numpy = all(cls is np.ndarray for v, cls in zip(roles, types, strict=True) if v in arrays)
    if are_numpy and 1 < len(arrays) <= MAX_UNROLLED_ARRAYS:  # arrays that own their memory
        tests = [f"{name}.base is None" for name in arrays]
        tests += [f"{a} is not {b}" for a, b in itertools.combinations(arrays, 2)]
        overlaps = f"() if {' and '.join(tests)} else {overlaps}"
    are_numbas = all(hasattr(types[int(name[1:])], "__cuda_ndarray__") for name in arrays)
    if are_numbas and 1 < len(arrays) <= MAX_UNROLLED_ARRAYS:  # arrays that lie apart
        tests = [f"(at_{v} := {v}.gpu_data.device_ctypes_pointer.value)" for v in arrays]
        apart = "(at_{0} + {0}.alloc_size <= at_{1} or at_{1} + {1}.alloc_size <= at_{0})"
        tests += itertools.starmap(apart.format, itertools.combinations(arrays, 2))
        overlaps = f"() if {' and '.join(tests)} else {overlaps}"
    state = "_rt_torch_state()" if Role.TENSOR in roles.values() else "None"
    return f"({text}{overlaps}, {state})"
