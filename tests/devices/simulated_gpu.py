"""An asynchronous GPU behind `torch.cuda`, `torch.xpu` or `torch.mps`, on a scripted clock.

Its tensors are the CPU's. Work takes effect only when the host waits for it. Each call is first
bound to the signature of PyTorch's own function, so one that PyTorch would refuse fails here.
"""

import contextlib
import inspect
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

LAUNCH_SECONDS, FILL_SECONDS, EVENT_SECONDS = 8e-6, 40e-6, 1e-6
UUID = "00112233-4455-6677-8899-aabbccddeeff"
_CUDA = {
    "major": 9,
    "minor": 0,
    "multi_processor_count": 132,
    "L2_cache_size": 50 << 20,
    "gcnArchName": "gfx942:sramecc+:xnack-",
}
_XPU = {"device_id": 0xBD5, "driver_version": "1.6", "gpu_subslice_count": 64}
PROPERTIES = {"cuda": _CUDA, "xpu": _XPU, "mps": {}}


class Stream:
    def __init__(self):
        self.ends, self.pending = 0.0, []


class SimulatedGpu(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.host = kind, 0.0
        self.stream, self.side = Stream(), Stream()
        self.properties = SimpleNamespace(name="Simulated", uuid=UUID, **PROPERTIES[kind])
        self.is_capturing, self.fault, self.waits, self.device_waits = False, None, 0, 0

    def launch(self, seconds, effect=None, stream=None, host_seconds=LAUNCH_SECONDS):
        stream = stream or self.stream
        self.host += host_seconds
        stream.ends = max(stream.ends, self.host) + seconds
        stream.pending += [effect] if effect else []

    def wait_for(self, stream, until=None):
        if self.fault:
            raise RuntimeError(self.fault)
        self.waits += 1
        self.host = max(self.host, stream.ends if until is None else until)
        while stream.pending:
            stream.pending.pop(0)()

    def synchronize(self, device=None):
        self.device_waits += 1
        self.wait_for(self.stream)
        self.wait_for(self.side)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == self.kind:
            kwargs["device"] = "cpu"
        if function is torch.Tensor.zero_:
            return self.launch(FILL_SECONDS)
        return function(*args, **kwargs)

    def install(self, monkeypatch):
        gpu, module = self, getattr(torch, self.kind)

        def like(real, stand_in):
            def checked(*args, **kwargs):
                inspect.signature(real).bind(*args, **kwargs)
                return stand_in(*args, **kwargs)

            return checked

        class Event:
            def __init__(self, enable_timing=False):
                assert enable_timing

            def record(self, stream):
                gpu.launch(EVENT_SECONDS, stream=stream, host_seconds=2e-6)
                self.stream, self.time = stream, stream.ends

            def query(self):
                return self.time <= gpu.host

            def synchronize(self):
                gpu.wait_for(self.stream, self.time)

            def elapsed_time(self, end):
                assert self.query() and end.query(), "PyTorch raises for an event that is not done"
                return (end.time - self.time) * 1e3

        stand_ins = {"is_available": lambda: True, "device_count": lambda: 1}
        stand_ins["synchronize"] = self.synchronize
        if self.kind == "mps":
            monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Simulated")
            monkeypatch.setattr(torch.backends.mps, "get_core_count", lambda: 10)
        else:
            for name in "record", "query", "synchronize", "elapsed_time":
                setattr(Event, name, like(getattr(module.Event, name), getattr(Event, name)))
            stand_ins |= {
                "Event": Event,
                "current_device": lambda: 0,
                "current_stream": lambda device: self.stream,
                "device": lambda device: contextlib.nullcontext(),
                "get_device_properties": lambda index: self.properties,
            }
            if hasattr(module, "is_current_stream_capturing"):  # XPU has it from PyTorch 2.11
                stand_ins["is_current_stream_capturing"] = lambda: self.is_capturing
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(module, name, like(getattr(module, name), stand_in))
        clock = SimpleNamespace(perf_counter=lambda: self.host)
        for user in "gpu_stopwatch", "torch_gpu":
            monkeypatch.setattr(f"rudatune.devices.{user}.time", clock)
