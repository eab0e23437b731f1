"""Each candidate's first run in a child process, where a crash or a hang costs only the child."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import logging
import os
import select
import signal
import time
from collections.abc import Callable, Collection
from typing import Any

from rudatune import settings
from rudatune.decision import Status, printable
from rudatune.devices import Device
from rudatune.results.history import IN_ISOLATION
from rudatune.results.request import Request
from rudatune.tunable import AnyTunable, Configured
from rudatune.tuning.processes.array_pickle import Parcel
from rudatune.tuning.processes.child import (
    START_LIMIT_SECONDS,
    Child,
    ChildDied,
    ChildHung,
    adopt_settings,
    become_disposable,
    describe_exit,
)
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.runner import Fault, describe_error

log = logging.getLogger("rudatune")

LIMIT_SECONDS = 20.0
PATIENCE = 10  # times the longest run that ended, if that is more than the limit

Verdict = tuple[Status, str] | None


class _CannotSend(Exception):
    pass


class Isolation:
    """A child serves until a candidate harms it. It only vets: what passes is then run as usual."""

    def __init__(self, request: Request, inputs: Inputs, beat: Callable[[], None]) -> None:
        self._request, self._inputs, self._beat = request, inputs, beat
        self._child: Child | None = None
        self._runs_in_child = 0
        self._longest = 0.0
        self._trouble: str | None = None  # why the inputs cannot be sent
        self._has_warned = False

    def vet(self, tunable: AnyTunable) -> None:
        """Raises `Fault` if it crashes, hangs, loses the device or writes out of bounds."""
        try:
            try:
                verdict = self._run_in_child(tunable)
            except _CannotSend as trouble:
                verdict = self._run_unsent(tunable, str(trouble))
        except ChildDied as death:
            verdict = "failed", str(death)
        if verdict is not None:
            self.close()
            raise Fault(verdict[0], f"{IN_ISOLATION} {verdict[1]}")

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child, self._runs_in_child = None, 0

    @property
    def _limit(self) -> float:
        asked = self._request.settings.isolate
        return max(LIMIT_SECONDS, PATIENCE * self._longest) if asked is True else asked

    def _run_in_child(self, tunable: AnyTunable) -> Verdict:
        child = self._started_child()
        self._send(child, _load_candidate, _maker_of(tunable))
        started = time.monotonic()
        try:
            verdict: Verdict = child.call(_run_loaded, limit=self._limit, while_waiting=self._beat)
        except ChildDied as death:
            if isinstance(death, ChildHung) or not self._runs_in_child:
                raise
            self.close()  # an earlier candidate may have done the harm
            return self._run_in_child(tunable)
        self._runs_in_child += 1
        self._longest = max(self._longest, time.monotonic() - started)
        return verdict

    def _started_child(self) -> Child:
        if self._trouble is not None:
            raise _CannotSend(self._trouble)
        if self._child is None:
            spec = self._request.spec
            try:
                self._child = Child()
                self._send(self._child, _load_device, self._request.device)
                self._send(self._child, _load_inputs, (self._inputs, spec.read_only, spec.reset))
            except (OSError, _CannotSend) as error:
                self.close()
                self._trouble = str(error)
                raise _CannotSend(self._trouble) from None
        return self._child

    def _send(self, child: Child, load: Callable[[Any], None], value: object) -> None:
        try:
            parcel = Parcel.of(value, self._request.stream)
            trouble = child.call(
                _open, load, parcel, limit=START_LIMIT_SECONDS, while_waiting=self._beat
            )
        except ChildDied as death:
            self.close()
            trouble = f"the child process {death}"
        except Exception as error:
            trouble = describe_error(error)
        if trouble is not None:
            raise _CannotSend(trouble)

    def _run_unsent(self, tunable: AnyTunable, trouble: str) -> Verdict:
        """A fork needs no pickle. It is the second choice: it inherits locks, but no threads."""
        if self._request.device.kind == "cpu" and hasattr(os, "fork"):
            with contextlib.suppress(OSError):
                return self._run_in_fork(tunable)
        if not self._has_warned:
            self._has_warned = True
            message = f"cannot isolate {tunable.name!r} in {self._request}, so it runs here"
            log.warning("%s", printable(f"{message}: {trouble}"))
        return None

    def _run_in_fork(self, tunable: AnyTunable) -> Verdict:
        spec, (reading, writing) = self._request.spec, os.pipe()
        with os.fdopen(reading, "rb", 0) as replies, os.fdopen(writing, "wb", 0) as reply:
            if (process := os.fork()) == 0:
                try:
                    faulthandler.disable()
                    become_disposable()
                    adopt_settings(settings.configured())
                    _load_device(self._request.device)
                    _load_inputs((self._inputs, spec.read_only, spec.reset))
                    _load_candidate(_maker_of(tunable))
                    reply.write(" ".join(_run_loaded() or ["ok"]).encode(errors="replace"))
                finally:
                    os._exit(0)
            reply.close()
            deadline, text = time.monotonic() + self._limit, None
            try:
                while text is None and (left := deadline - time.monotonic()) > 0:
                    self._beat()
                    if select.select([replies], [], [], min(left, 0.25))[0]:
                        text = replies.read(4096).decode(errors="replace")
            finally:
                if text != "":  # else it is ending by itself, and its status says how
                    os.kill(process, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
        if text is None:
            return "failed", f"was ended at the time limit of {self._limit:g} s"
        word, _, reason = (text or f"failed {describe_exit(status)}").partition(" ")
        return None if word == "ok" else ("wrong" if word == "wrong" else "failed", reason)


def _maker_of(tunable: AnyTunable) -> Callable[[], Any]:
    """A space's `make` runs in the child too, and the space itself stays behind."""
    fn = tunable.fn
    if isinstance(fn, Configured):
        return functools.partial(fn.family.make, **fn.family.space._config_at(fn.position))
    return functools.partial(_itself, fn)


def _itself(value: Any) -> Any:
    return value


# The rest runs in the child.

_loaded: dict[str, Any] = {}


def _open(load: Callable[[Any], None], parcel: Parcel) -> str | None:
    try:
        load(parcel.open())
    except Exception as error:
        return describe_error(error)
    return None


def _load_device(device: Device) -> None:
    _loaded["device"] = device


def _load_inputs(sent: tuple[Inputs, Collection[int], Callable[[], object] | None]) -> None:
    inputs, read_only, _loaded["reset"] = sent
    _loaded["copies"] = TrialCopies(inputs, read_only, None)


def _load_candidate(make: Callable[[], Any]) -> None:
    _loaded["make"] = make


def _run_loaded() -> Verdict:
    copies = _loaded["copies"]
    with _loaded["device"]._backend.stopwatch(None, copies.originals, False) as stopwatch:
        try:
            inputs = copies.fresh()
            if _loaded["reset"] is not None:
                _loaded["reset"]()
            stopwatch.run(functools.partial(_loaded["make"](), *inputs))
        except Exception:  # the parent meets an ordinary error itself, and judges it
            lost = stopwatch.why_lost()
            return ("failed", f"lost the device: {lost}") if lost else None
    return ("wrong", stray) if (stray := copies.stray_write()) else None
