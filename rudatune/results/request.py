"""One call that the hit path could not answer."""

from __future__ import annotations

import functools
import sys
from typing import Any

import attrs

from rudatune.decision import printable
from rudatune.devices import Device
from rudatune.results.sources import SetSources, sources_of
from rudatune.settings import Settings
from rudatune.store.key_format import describe_key
from rudatune.store.record import Address, Record
from rudatune.tunable_set import AnySet, SetSpec
from rudatune.values.signature.atoms import Atoms, read
from rudatune.values.signature.description import Signature


@attrs.frozen(eq=False, kw_only=True)
class Request:
    """A call's set, key and inputs, with the settings in force and the address of its result."""

    address: Address
    fallbacks: tuple[Address, ...] = ()  # see `addresses.py`
    device: Device
    tunables: AnySet
    key: Any
    inputs: tuple[Any, ...]
    stream: int | None
    settings: Settings
    holds_tensors: bool = False

    @property
    def spec(self) -> SetSpec:
        return self.tunables._spec

    @property
    def sources(self) -> SetSources:
        return sources_of(self.spec)

    @property
    def toolchain(self) -> str:
        return self.device._backend.toolchain

    @property
    def must_be_deterministic(self) -> bool:
        return self.holds_tensors and sys.modules["torch"].are_deterministic_algorithms_enabled()

    @functools.cached_property
    def signature(self) -> Signature:
        """Read it before anything runs on the inputs."""
        return Signature(self._atoms_and_arrays[0], len(self.sources.captured))

    @property
    def arrays(self) -> list[Any]:
        """Those that the signature describes, in its order."""
        return self._atoms_and_arrays[1]

    @functools.cached_property
    def _atoms_and_arrays(self) -> tuple[Atoms, list[Any]]:
        return read([*self.inputs, *(get() for get in self.sources.captured)])

    def is_capturing(self) -> bool:
        """Whether the caller's stream is being captured into a CUDA graph, so nothing can run."""
        return self.device._backend.is_capturing(self.stream, self.inputs)

    def empty_record(self) -> Record:
        return Record(
            address=self.address,
            key_text=describe_key(self.key),
            arch=self.device.arch,
            toolchain=self.toolchain,
            ranking=(),
            exact_hardware=True,
        )

    def __str__(self) -> str:
        """For messages: `mylib.softmax for key (64, 128) on cpu (…)`."""
        address = self.address
        name = f"{address.tuner}/{address.set_name}" if address.set_name else address.tuner
        key = describe_key(self.key)
        return printable(f"{name} for key {key:.500} on {self.device} ({address.hardware})")
