"""From the arguments of a call to a `Request`: its settings, its device and its addresses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from rudatune.devices import Device, get_device
from rudatune.devices.arrays import is_stream, stream_handle
from rudatune.results.addresses import addresses_of, hardware_names, holds_tensor, torch_threads
from rudatune.results.request import Request
from rudatune.settings import resolve
from rudatune.tunable_set import AnySet, TunableSet

NO_KEY: Any = object()


@attrs.frozen
class Requests:
    """Makes the requests of one tuner."""

    name: str
    version: str
    settings: Mapping[str, Any]

    def make(
        self,
        device: Device | str,
        tunables: AnySet,
        inputs: tuple[Any, ...],
        stream: object = None,
        call_settings: dict[str, Any] | None = None,
        key: object = NO_KEY,
        is_compiled: bool = False,  # by `torch.compile`, which hands over no inputs
    ) -> Request:
        check_call(tunables, inputs)
        if key is NO_KEY or (inputs and tunables._spec.quick_key_fn):
            key = tunables._spec.key_fn(*inputs)
        settings, found = resolve(self.settings, call_settings or {}), get_device(device)
        if settings.threads is None and tunables._spec.threads:
            settings = attrs.evolve(settings, threads=tunables._spec.threads)
        if stream is None and found.kind != "cpu":
            stream = next(filter(is_stream, inputs), None)
        threads = default_threads = settings.thread_count
        holds_tensors = is_compiled or holds_tensor(inputs)
        if holds_tensors and not settings.threads and (count := torch_threads(found)):
            settings = settings if count == threads else attrs.evolve(settings, threads=count)
            threads = count
        hardware = hardware_names(found, threads, default_threads)
        address, *fallbacks = addresses_of((self.name, self.version, tunables.name), hardware, key)
        return Request(
            address=address,
            fallbacks=tuple(fallbacks),
            device=found,
            tunables=tunables,
            key=key,
            inputs=inputs,
            stream=stream_handle(stream),
            settings=settings,
            holds_tensors=holds_tensors,
        )


def check_call(tunables: object, inputs: object) -> None:
    if not isinstance(tunables, TunableSet):
        raise TypeError(f"tunables must be a TunableSet, not {type(tunables).__name__}")
    if not isinstance(inputs, tuple):
        raise TypeError(f"inputs must be a tuple, as in (x,), not {type(inputs).__name__}")
