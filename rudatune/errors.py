"""What candidates raise to the tuner, and what the tuner raises to its caller."""

from __future__ import annotations

from collections.abc import Mapping


class Unsupported(Exception):
    """Raised by a candidate, before it writes anything, to refuse these inputs.

    Args:
        reason: What the candidate needs, for people to read.
    """

    def __init__(self, reason: str) -> None:
        self.args = (reason,)  # `torch.compile` cannot trace `super().__init__` here
        self.reason = reason


class TuningError(RuntimeError):
    """No candidate could answer.

    Attributes:
        reasons: Why not, by the candidate's name.
    """

    def __init__(self, message: str, reasons: Mapping[str, str] | None = None) -> None:
        self.reasons = dict(reasons or {})
        lines = [f"  {name}: {reason}" for name, reason in self.reasons.items()]
        super().__init__("\n".join([message, *lines]))


class NotTuned(TuningError):
    """A key has no stored result, and the mode is `strict`."""


class DeviceLost(TuningError):
    """A candidate faulted in its trial, and the CUDA context is lost. `reasons` names it.

    Restart the process, which will skip that candidate, or tune with `isolate=True`.
    """
