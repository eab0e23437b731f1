"""Run PTX straight on the interpreter, with no driver and no compiler."""

import numpy as np
import pytest

from rudatune.emulator.architectures import ARCHITECTURES
from rudatune.emulator.linker import Module
from rudatune.emulator.machine.launch import Launch
from rudatune.emulator.machine.memory import GlobalMemory
from rudatune.emulator.machine.scheduler import run_launch

# Around a snippet: %a and %b are its arguments, %t the thread, %own the address of the thread's
# word in the first argument, and %s the start of dynamic shared memory.
FRAME = """.version 8.0
.target sm_75
.extern .shared .align 1024 .b8 buffer[];
{functions}
.visible .entry snippet(.param .u64 a, .param .u64 b) {{
.reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<40>, %t, %s; .reg .b64 %d<9>, %a, %b, %own;
ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; mov.u32 %t, %tid.x; mov.u32 %s, buffer;
mad.wide.u32 %own, %t, 4, %a;
{body}
}}"""


class Machine:
    def __init__(self):
        self.memory = GlobalMemory()

    def upload(self, array):
        """Returns its address, and a view of it in device memory."""
        allocation = self.memory.allocate(array.nbytes, 0)
        view = allocation.contents.view(array.dtype).reshape(array.shape)
        view[...] = array
        return allocation.address, view

    def launch(self, text, name, arguments, *, arch="sm_90", grid=(1, 1, 1), threads=32, **options):
        """Arguments are integers or bytes. Returns the counters."""
        kernel = Module(text, self.memory, ARCHITECTURES[arch]).kernel(name)
        packed = bytearray(kernel.ends["param"])
        for (offset, size), value in zip(kernel.parameters, arguments, strict=True):
            data = value if isinstance(value, bytes) else value.to_bytes(size, "little")
            packed[offset : offset + size] = data
        launch = Launch(
            kernel=kernel,
            grid=grid,
            block=(threads, 1, 1),
            parameters=bytes(packed),
            memory=self.memory,
            **options,
        )
        self.counters, self.nanoseconds = run_launch(launch)
        return self.counters

    def run(self, body, a=None, b=None, *, threads=32, functions="", **options):
        """Runs a snippet, and returns what it leaves in `a`: by default, a word for each thread."""
        a_address, result = self.upload(np.zeros(threads, np.uint32) if a is None else a)
        b_address = 0 if b is None else self.upload(b)[0]
        self.text = FRAME.format(body=body, functions=functions)
        options.setdefault("dynamic_shared", 4096)
        self.launch(self.text, "snippet", [a_address, b_address], threads=threads, **options)
        return result


@pytest.fixture
def machine():
    return Machine()
