"""`autotune`: a kernel's block size and constants, as a space of candidates under `tuned`."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from typing import Any

import numpy as np
from numba import cuda

from rudatune.cuda.launch import EXTRAS, Function, launcher, names_taken, reference_launch
from rudatune.cuda.variants import UNDEFINED, Variants, functions_of, variables_of
from rudatune.decision import Decision
from rudatune.decorator.default_key import field_of, key_class
from rudatune.decorator.tuned import Axes, full_name, tuned
from rudatune.devices.arrays import adapter_for, is_stream, stream_handle
from rudatune.generated_code import compile_function
from rudatune.log import log
from rudatune.numpy_shim import import_numba_array_support
from rudatune.space import Space, config_label
from rudatune.tunable import Tunable
from rudatune.tunable_set import Outcome

USUAL_BLOCKS: dict[int, list[Any]] = {  # by the number of axes. The first answers untuned calls.
    1: [256, 128, 512, 64, 1024, 32],
    2: [(16, 16), (32, 8), (32, 4), (8, 8), (32, 16), (64, 4), (8, 32), (32, 32)],
    3: [(8, 8, 4), (32, 4, 2), (16, 4, 4), (4, 4, 4), (8, 8, 8), (32, 8, 1)],
}
_UNSAFE = "%s runs untuned: it takes a pointer, so trials need `read_only` or `reset` to be safe"
_OWN = slice(-len(EXTRAS))  # the kernel's arguments among the inputs
_plain_types: set[type] = set()  # Numba's device arrays and streams, and scalars
_external_stream = functools.lru_cache(lambda handle: cuda.external_stream(handle))

# `__call__` is written out for each kernel's parameters, since it runs on every launch.
_CALL = """
if {0}type(_rt_on := stream or _rt_self._stream) in _rt_plain and (ntasks or _rt_sized):
    return _rt_self._call({1}_rt_on, ntasks, 0)
return _rt_self._launch(({1}), stream, ntasks)
"""


class TunedKernel:
    """A kernel with a tuned launch, `tune` and `lookup`. It keeps all else of Numba's."""

    __call__: Function

    def __init__(self, kernel: Any, geometry: Any, space: Axes, reference: Any, **options: Any):
        if not (hasattr(kernel, "py_func") and hasattr(kernel, "forall")):
            raise TypeError(f"autotune goes above @cuda.jit, and {kernel!r} is no kernel")
        if geometry["size"] is not None and geometry["grid"] is not None:
            raise TypeError("give `size`, the threads that are needed, or `grid`, and not both")
        functools.update_wrapper(self, kernel.py_func, updated=())
        self.__wrapped__, self._geometry, self._reference = kernel, geometry, reference
        self._space = space if isinstance(space, Space) else Space(space)
        self._names = tuple(inspect.signature(kernel.py_func).parameters)
        self._has_extent = geometry["size"] is not None or geometry["grid"] is not None
        if takes_pointers := "*" in str(getattr(kernel, "signatures", "")):
            options.setdefault("device", "cuda")  # perhaps no argument is an array
        self._is_unsafe = takes_pointers and not (options.get("reset") or options.get("read_only"))
        self._key, self._stream = options.get("key"), None
        for name, adapter in ("inputs", _trial_inputs), ("check", _check):
            options[name] = options.get(name) and functools.partial(adapter, options[name])
        options.update(name=options.get("name") or full_name(self), key=self._key and self._key_of)
        inputs = ", ".join([*self._names, *EXTRAS])
        first = compile_function(inputs, f"_rt_self._first()({inputs})", {"self": self})
        self._tuned = tuned(first, **options)
        self.tuner = self._tuned.tuner
        own = [name + "_" * (name in ("stream", "ntasks")) for name in self._names]
        tests, names = ("".join(map(x.format, own)) for x in ("type({}) in _rt_plain and ", "{}, "))
        header, body = f"_rt_self, {names}*, stream=None, ntasks=None", _CALL.format(tests, names)
        call = compile_function(header, body, {"plain": _plain_types, "sized": self._has_extent})
        self.__class__ = type("TunedKernel", (TunedKernel,), {"__call__": call})
        variables = variables_of(kernel.py_func).items()
        if {name for name, value in variables if value is UNDEFINED} <= {*next(iter(self._space))}:
            self._call  # noqa: B018 - errors come now, unless a device function is defined later

    def _launch(self, arguments: tuple[Any, ...], stream: Any, ntasks: int | None) -> None:
        copies_back: list[Function] = []
        self._call(*self._inputs(arguments, stream, ntasks, copies_back))
        for copy_back in copies_back:
            copy_back()

    def forall(self, ntasks: int, tpb: Any = 0, stream: Any = 0, sharedmem: int = 0) -> Any:
        """A tuned launch of at least `ntasks` threads. With a block size, it is Numba's own."""
        if tpb and (is_stream(tpb) or tpb > 1024):
            tpb, stream = 0, tpb
        if tpb or sharedmem or ntasks <= 0:
            return self.__wrapped__.forall(ntasks, tpb, stream, sharedmem)
        return functools.partial(self, stream=stream, ntasks=ntasks)

    def tune(self, *arguments: Any, stream: Any = None, ntasks: int | None = None) -> Decision:
        return self._tuned.tune(*self._inputs(arguments, stream, ntasks, []))

    def lookup(self, *arguments: Any, stream: Any = None, ntasks: int = 1) -> Decision | None:
        return self._tuned.lookup(*self._inputs(arguments, stream, ntasks, []))

    def __getitem__(self, configuration: Any) -> Any:
        return self.__wrapped__[configuration]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> str:
        return str(self.__qualname__)

    @functools.cached_property
    def _call(self) -> Function:
        """A launch on the set's inputs. The first use of this adds the candidates."""
        import_numba_array_support()
        kernel, geometry, space = self.__wrapped__, self._geometry, self._space
        variables = {name for each in functions_of(kernel) for name in variables_of(each)}
        axes = {*space._axes} or {name for config in space for name in config}
        if clash := axes.intersection(self._names):
            raise ValueError(f"the axis {min(clash)!r} has the name of an argument of the kernel")
        compiled, known = axes & {*variables, "max_registers"}, [*self._names, *axes, "block"]
        taken = {name for what, fn in geometry.items() for name in names_taken(fn, known, what)}
        if unread := axes - compiled - taken - {"block"}:
            raise ValueError(
                f"nothing reads the axis {min(unread)!r}: it is no global or closure variable of "
                f"{self.__name__} or its device functions, and no function of the launch takes it"
            )
        if "block" not in axes and not callable(blocks := geometry["block"]):
            space = _with_blocks(space, blocks or USUAL_BLOCKS[_axes_read_by(kernel)])
        self._variants, first = Variants(kernel, compiled), next(iter(space))
        digested = kernel, *[each for each in geometry.values() if not isinstance(each, list)]
        make = functools.partial(launcher, self._variants, self._names, geometry, *digested)
        self._first = functools.partial(make, **first)
        made = self._tuned.tunables._with(members={}, key_fn=self._key_of, quick_key_fn=None)
        if self._reference is None:  # and if nothing runs, the first raises the kernel's own error
            self._tuned._reference = f"{self.__name__}[{config_label(first)}]"
            made = made._with(reference_may_fail=True)
        else:
            launch = functools.partial(reference_launch, self._reference, first)
            made = made.with_(Tunable("reference", launch))._with(reference_races=False)
            made = made.with_heuristic(lambda key, tunables: tunables[1:])
        prepare = self._variants.prepare if compiled else None
        self._tuned._tunables = made.with_space(self.__name__, space, make, prepare=prepare)
        if self._is_unsafe:
            log.warning(_UNSAFE, self.__name__)
        is_tuned = not (self._is_unsafe or cuda.config.ENABLE_CUDASIM)
        return self._tuned.__call__ if is_tuned else self._first()

    def _inputs(self, given: Any, stream: Any, tasks: Any, copies_back: Any) -> tuple[Any, ...]:
        self._call  # noqa: B018 - the candidates must be there
        if not (tasks or self._has_extent):
            raise TypeError("give autotune a `size` or a `grid`, or launch with .forall(n)")
        for each in given if stream is None else ():
            if (adapter := adapter_for(each)) and adapter.library in ("torch", "cupy"):
                stream = stream or adapter.current_stream(each)
        self._stream = self._stream or cuda.default_stream()
        if type(stream := stream or self._stream) is not type(self._stream):
            stream = _external_stream(stream_handle(stream))
        arguments = [_on_device(each, stream, copies_back) for each in given]
        _plain_types.update(type(x) for x in [*arguments, stream] if _is_plain(x))
        moved = [a is not b and _is_plain(a) for a, b in zip(arguments, given, strict=True)]
        return *arguments, stream, tasks, sum(bit << at for at, bit in enumerate(moved))

    def _key_of(self, *inputs: Any) -> Any:
        own, fields = inputs[_OWN], key_class(self._names)
        key = self._key(*own) if self._key else fields._make(map(field_of, own))
        self._variants.expect(key, own)
        return key


def autotune(
    kernel: Any = None,
    *,
    block: Any = None,
    size: Any = None,
    grid: Any = None,
    space: Axes | None = None,
    shared_bytes: int | Function = 0,
    reference: Function | None = None,
    **options: Any,
) -> Any:
    """Tune a Numba kernel's block size and constants. A decorator, with or without brackets.

    Args:
        kernel: What `cuda.jit` returned.
        block: A number, a tuple, a list of choices or a function. By default, the usual sizes.
        size: Gives the threads that are needed along each axis. Like the other functions, it takes
            by name any of the kernel's arguments, the axes and `block`.
        grid: Gives the blocks along each axis, in place of `size`.
        space: A `Space`, or its axes. One that is named like a global or closure variable of the
            kernel, or of its device functions, replaces that. `max_registers` is the compiler's.
        shared_bytes: The dynamic shared memory of a block, or a function that gives it.
        reference: Takes the kernel's arguments, and writes what the kernel should.
        **options: Those of `tuned`, such as `key`, `read_only` and `mode`.

    Returns:
        A kernel to launch as `kernel(..., stream=None)` or `kernel.forall(n)(...)`.
    """
    geometry = {"block": block, "size": size, "grid": grid, "shared_bytes": shared_bytes}
    options.update(geometry=geometry, space={} if space is None else space, reference=reference)
    decorate: Function = functools.partial(TunedKernel, **options)
    return decorate if kernel is None else decorate(kernel)


def _with_blocks(space: Space, blocks: Any) -> Space:
    """The block varies slowest, so that neighbours are different compiles."""
    blocks = [blocks] if isinstance(blocks, int | tuple) else blocks
    if type(space) is Space and space._where is None:  # which need not be listed
        return Space({"block": blocks, **space._axes})
    return Space.of({"block": block, **config} for block in blocks for config in space)


def _axes_read_by(kernel: Any) -> int:
    """As in `cuda.grid(2)` or `cuda.threadIdx.y`."""
    steps = [step.argval for each in functions_of(kernel) for step in dis.get_instructions(each)]
    read = {b for a, b in itertools.pairwise(filter(None, steps)) if a in ("grid", "threadIdx")}
    return 3 if read & {3, "z"} else 2 if read & {2, "y"} else 1


def _on_device(value: Any, stream: Any, copies_back: list[Function]) -> Any:
    """Host arrays go to the device before the tuner sees them, so that no copy is timed."""
    hint = type(value).__name__ if isinstance(value, cuda.In | cuda.Out) else None
    if type(value := value.value if hint else value) is tuple:
        return tuple(_on_device(part, stream, copies_back) for part in value)
    if not isinstance(value, np.ndarray) or hasattr(value, "gpu_data"):
        return value
    copy = cuda.to_device(value, stream)
    if hint != "In" and value.flags.writeable:
        copies_back.append(functools.partial(copy.copy_to_host, value, stream))
    return copy


def _is_plain(value: Any) -> bool:
    is_numbas = type(value).__module__.startswith("numba") and not isinstance(value, np.ndarray)
    return is_numbas or np.isscalar(value)


def _trial_inputs(make: Function, key: Any, *inputs: Any) -> Any:
    return make(key, *inputs[_OWN])


def _check(check: Function, key: Any, *outcomes: Any) -> Any:
    return check(key, *[Outcome(None, each.inputs[_OWN]) for each in outcomes])
