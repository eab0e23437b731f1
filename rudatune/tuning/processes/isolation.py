"""Each candidate's first run in a child process, where a crash or a hang costs only the child."""

from __future__ import annotations

import contextlib
import contextvars
import faulthandler
import functools
import os
import selectors
import signal
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from rudatune import settings
from rudatune.decision import Status
from rudatune.devices import Device
from rudatune.log import WarnOnce
from rudatune.results.request import Request
from rudatune.store.record import Cause
from rudatune.tunable import AnyTunable, Configured
from rudatune.tuning.processes.array_pickle import ArrayPickle
from rudatune.tuning.processes.child import (
    START_LIMIT_SECONDS,
    Child,
    ChildDied,
    ChildHung,
    adopt_settings,
    describe_exit,
    detach_child,
)
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.failures import Disqualified, describe_error

LIMIT_SECONDS = 20.0
LIMIT_RATIO = 10  # times the longest run that ended, if that is more than the limit

Maker = Callable[[], Any]  # of a candidate's function
Harm = tuple[Status, str] | None  # what a run did that must not happen in the caller's process


class _CannotSend(Exception):
    """The inputs or the candidate cannot be pickled, or unpickled in the child."""


class Isolation:
    """One child runs the candidates until one harms it. Those that pass then run as usual."""

    def __init__(self, request: Request, inputs: Inputs, heartbeat: Callable[[], None]) -> None:
        self._request, self._inputs, self._heartbeat = request, inputs, heartbeat
        self._child: Child | None = None
        self._runs_in_child = 0
        self._longest = 0.0
        self._unsendable: str | None = None  # why the inputs cannot be sent
        self._warn = WarnOnce()

    def run(self, tunable: AnyTunable, *, with_backward: bool) -> None:
        """Raises `Disqualified` if it crashes, hangs, loses the device or writes out of bounds."""
        make = _maker_of(tunable, self._request.spec.trial_run)
        if with_backward:
            from rudatune.tuning.trial.gradients import run_both_passes

            make = _through(run_both_passes, make)
        try:
            try:
                harm = self._run_in_child(make)
            except _CannotSend as error:
                harm = self._run_unsent(tunable.name, make, str(error))
        except ChildDied as death:
            harm = "failed", str(death)
        if harm is not None:
            self.close()
            raise Disqualified(harm[0], f"its isolated run {harm[1]}", Cause.ISOLATED_RUN)

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child, self._runs_in_child = None, 0

    @property
    def _limit(self) -> float:
        asked = self._request.settings.isolate
        return max(LIMIT_SECONDS, LIMIT_RATIO * self._longest) if asked is True else asked

    def _run_in_child(self, make: Maker) -> Harm:
        child = self._started_child()
        self._send(child, _load_candidate, make)
        started = time.monotonic()
        try:
            harm: Harm = child.call(_run_loaded, limit=self._limit, while_waiting=self._heartbeat)
        except ChildDied as death:
            if isinstance(death, ChildHung) or not self._runs_in_child:
                raise
            self.close()  # an earlier candidate may have done the harm
            return self._run_in_child(make)
        self._runs_in_child += 1
        self._longest = max(self._longest, time.monotonic() - started)
        return harm

    def _started_child(self) -> Child:
        if self._unsendable is not None:
            raise _CannotSend(self._unsendable)
        if self._child is None:
            spec = self._request.spec
            try:
                self._child = Child()
                self._send(self._child, _load_device, self._request.device)
                self._send(self._child, _load_inputs, (self._inputs, spec.read_only, spec.reset))
            except (OSError, _CannotSend) as error:
                self.close()
                self._unsendable = str(error)
                raise _CannotSend(self._unsendable) from None
        return self._child

    def _send(self, child: Child, load: Callable[[Any], None], value: object) -> None:
        try:
            pickled = ArrayPickle.of(value, self._request.stream)
            reason = child.call(
                _open, load, pickled, limit=START_LIMIT_SECONDS, while_waiting=self._heartbeat
            )
        except ChildDied as death:
            self.close()
            reason = f"the child process {death}"
        except Exception as error:
            reason = describe_error(error)
        if reason is not None:
            raise _CannotSend(reason)

    def _run_unsent(self, name: str, make: Maker, reason: str) -> Harm:
        """A fork needs no pickle. It is the second choice: it inherits locks, but no threads."""
        if self._request.device.kind == "cpu" and hasattr(os, "fork"):
            with contextlib.suppress(OSError):
                return self._run_in_fork(make)
        message = f"cannot isolate {name!r} in {self._request}, so it runs here"
        self._warn("unsent", f"{message}: {reason}")
        return None

    def _run_in_fork(self, make: Maker) -> Harm:
        spec, (reading, writing) = self._request.spec, os.pipe()

        def run_and_reply() -> None:
            _load_inputs((self._inputs, spec.read_only, spec.reset))
            reply.write(" ".join(_run_loaded() or ["ok"]).encode(errors="replace"))

        with (
            os.fdopen(reading, "rb", 0) as replies,
            os.fdopen(writing, "wb", 0) as reply,
            selectors.DefaultSelector() as selector,  # `select` takes no descriptor above 1023
        ):
            selector.register(replies, selectors.EVENT_READ)
            if (process := os.fork()) == 0:
                try:
                    faulthandler.disable()
                    detach_child()
                    adopt_settings(settings.configured())
                    _load_device(self._request.device)
                    _load_candidate(make)
                    _call_on_a_new_thread(run_and_reply)
                finally:
                    os._exit(0)
            reply.close()
            deadline, text = time.monotonic() + self._limit, None
            try:
                while text is None and (left := deadline - time.monotonic()) > 0:
                    self._heartbeat()
                    if selector.select(min(left, 0.25)):
                        text = replies.read(4096).decode(errors="replace")
            finally:
                if text != "":  # else it is ending by itself, and its status says how
                    os.kill(process, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
        if text is None:
            return "failed", f"was ended at the time limit of {self._limit:g} s"
        word, _, reason = (text or f"failed {describe_exit(status)}").partition(" ")
        return None if word == "ok" else ("wrong" if word == "wrong" else "failed", reason)


def _maker_of(tunable: AnyTunable, trial_run: Callable[..., Any] | None) -> Maker:
    """A space's `make` runs in the child too, and the space itself stays behind."""
    if trial_run is not None:
        return _through(trial_run, _maker_of(tunable, None))
    fn = tunable.fn
    if isinstance(fn, Configured):
        return functools.partial(fn.family.make, **fn.family.space._config_at(fn.position))
    return lambda: fn


def _through(run: Callable[..., Any], make: Maker) -> Maker:
    return lambda: functools.partial(run, make())


# The rest runs in the child.

_loaded: dict[str, Any] = {}


def _call_on_a_new_thread(function: Callable[[], None]) -> None:
    """GNU OpenMP keeps a pool for each thread. The forking thread's is gone, and would hang."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=[function])
    try:
        thread.start()
    except RuntimeError:  # no more threads may start
        function()
    else:
        thread.join()


def _open(load: Callable[[Any], None], pickled: ArrayPickle) -> str | None:
    try:
        load(pickled.open())
    except Exception as error:
        return describe_error(error)
    return None


def _load_device(device: Device) -> None:
    _loaded["device"] = device


def _load_inputs(sent: tuple[Inputs, Collection[int], Callable[[], object] | None]) -> None:
    inputs, read_only, _loaded["reset"] = sent
    _loaded["copies"] = TrialCopies(inputs, read_only, None)


def _load_candidate(make: Maker) -> None:
    _loaded["make"] = make


def _run_loaded() -> Harm:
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
