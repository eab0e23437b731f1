"""One call that the hit path could not answer."""

from __future__ import annotations

from typing import Any

import attrs

from rudatune.decision import printable
from rudatune.devices import Device
from rudatune.results.sources import SetSources, sources_of
from rudatune.settings import Settings
from rudatune.store.key_format import describe_key
from rudatune.store.record import Address
from rudatune.tunable_set import AnySet, SetSpec


@attrs.frozen(eq=False, kw_only=True)
class Request:
    address: Address
    device: Device
    tunables: AnySet
    key: Any
    inputs: tuple[Any, ...]
    stream: int | None
    settings: Settings
    follows_stale: bool = False  # a result of another toolchain, or of candidates since edited

    @property
    def spec(self) -> SetSpec:
        return self.tunables._spec

    @property
    def sources(self) -> SetSources:
        return sources_of(self.tunables)

    def __str__(self) -> str:
        """For messages: `mylib.softmax for key (64, 128) on cpu (…)`."""
        address = self.address
        name = f"{address.tuner}/{address.set_name}" if address.set_name else address.tuner
        key = describe_key(self.key)
        return printable(f"{name} for key {key:.500} on {self.device} ({address.hardware})")
