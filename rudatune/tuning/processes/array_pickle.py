"""Sending inputs to another process, with their strides, alignment and overlap."""

from __future__ import annotations

import io
import pickle
from typing import Any, NamedTuple

import attrs
import numpy as np

from rudatune.devices.arrays import adapter_for, is_stream
from rudatune.devices.arrays.array_specs import ArraySpec, array_spec_of, default_stream_like
from rudatune.tuning.processes.pickling import pickle_for_child
from rudatune.tuning.trial.copies import ALIGNMENT_KEPT
from rudatune.values.spans import Span, overlapping, span_of

_LAST_BUILT_IN_STREAM = 2  # handles up to this name default streams, in every process


class _Region(NamedTuple):
    """Memory in which some arrays overlap."""

    data: bytes
    misalignment: int
    arrays: dict[int, tuple[ArraySpec, int]]  # by number: the array, and its offset in `data`


@attrs.frozen
class ArrayPickle:
    """A pickle whose arrays travel apart, as raw memory, from whatever device they are on."""

    _payload: bytes
    _regions: list[_Region]

    @staticmethod
    def of(value: object, stream: int | None) -> ArrayPickle:
        """A stream means nothing in another process, so each becomes the default one there."""
        spans: dict[int, Span] = {}
        handles = {stream}

        def stand_in(part: Any) -> object:
            if type(part) is int:
                is_handle = part > _LAST_BUILT_IN_STREAM and part in handles
                return ("stream", "") if is_handle else None
            if is_stream(part):
                return "stream", type(part).__module__
            if (span := span_of(part)) is None:
                return None
            spans[id(part)] = span
            handles.add(span.adapter.current_stream(part))
            return "array", id(part)

        payload = pickle_for_child(value, stand_in)
        groups = overlapping([*spans.values()])
        return ArrayPickle(payload, [_pack(group, stream) for group in groups])

    def open(self) -> Any:
        arrays: dict[int, Any] = {}
        for region in self._regions:
            arrays |= _unpack(region)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: Any) -> Any:
                return arrays[name[1]] if name[0] == "array" else default_stream_like(name[1])

        return Unpickler(io.BytesIO(self._payload)).load()


def _pack(spans: list[Span], stream: int | None) -> _Region:
    first, size = spans[0], max(span.high for span in spans) - spans[0].low
    data = first.adapter.memory(first.array, stream).read(first.low, size).tobytes()
    arrays = {id(s.array): (array_spec_of(s.array), s.address - first.low) for s in spans}
    return _Region(data, first.low % ALIGNMENT_KEPT, arrays)


def _unpack(region: _Region) -> dict[int, Any]:
    array_specs = [array_spec for array_spec, _ in region.arrays.values()]
    # Each library views only its own buffers, and any can view a NumPy one's memory.
    owner = next((each for each in array_specs if each.library != "numpy"), array_specs[0])
    buffer = owner.allocate(len(region.data) + ALIGNMENT_KEPT)
    adapter = adapter_for(buffer)
    assert adapter is not None
    start = (region.misalignment - adapter.address(buffer)) % ALIGNMENT_KEPT
    data = np.frombuffer(region.data, np.uint8)
    adapter.memory(buffer, None).write(adapter.address(buffer) + start, data)
    return {
        number: array_spec.build(buffer, start + offset)
        for number, (array_spec, offset) in region.arrays.items()
    }
