"""Every private name of PyTorch's that the package uses, with the reason for each.

A name is looked up when it is used, so one that a later PyTorch drops breaks only its own feature.
Those that every tuning uses once PyTorch is imported, with or without tensors, are skipped if they
are gone. `tests/pytorch/test_internals.py` fails when any of them goes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Tracers, transforms and modes. Only `torch.compile` and `torch.jit` have a public test.


def is_in_functorch_transform() -> bool:
    """Under `vmap` or another transform of `torch.func`."""
    return bool(torch._C._are_functorch_transforms_active())


def is_in_forward_ad() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def has_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode` would see the operators that run now."""
    return bool(torch._C._len_torch_dispatch_stack())


def has_interceptor() -> bool:
    """Any of those three, or `jit.trace`, in one call for a warm layer. Dynamo cannot trace it."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def _has_tracing_mode() -> bool:
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))
    return any(mode is not None for mode in modes)


TRACER_TESTS: tuple[Callable[[], Any], ...] = (
    _has_tracing_mode,
    is_in_functorch_transform,
    lambda: torch._ops._len_torch_dispatch_stack_pre_dispatch(),
    lambda: torch.fx._symbolic_trace.is_fx_symbolic_tracing(),
    lambda: torch.jit.is_tracing(),  # public, but TorchScript is being removed
)


def is_tracing() -> bool:
    """Under export, `torch.fx`, `jit.trace`, a fake mode, or a transform such as `vmap`."""
    for test in TRACER_TESTS:
        with contextlib.suppress(AttributeError):
            if test():
                return True
    return False


def dynamo_may_break_the_graph() -> bool:
    """While Dynamo traces. No public name tells whether `fullgraph=True` was given."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    is_forbidden = torch._dynamo.utils._get_error_on_graph_break()
    return not (tracer.one_graph or tracer.export or is_forbidden)


def saved_tensor_hooks() -> Any:
    """The `pack` and `unpack` in force, as under checkpointing, or `None`."""
    with contextlib.suppress(AttributeError):
        return torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None


@contextlib.contextmanager
def without_modes_and_saved_tensor_hooks() -> Iterator[None]:
    """The public API can only add a mode or a hook, and the caller's would still be entered."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError):
            stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        with contextlib.suppress(AttributeError):
            autograd = torch._C._autograd
            while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
                stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
                autograd._pop_saved_tensors_default_hooks()
        yield


# Tensors. None of these properties has a public accessor.


def tracer_tensor_types() -> tuple[type, ...]:
    """The classes that stand in for plain tensors while a model is traced."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    return FakeTensor, FunctionalTensor


def is_fake_or_transformed(tensor: Any) -> bool:
    return bool(
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._is_functional_tensor(tensor)
        or (type(tensor) is not torch.Tensor and torch._subclasses.fake_tensor.is_fake(tensor))
    )


def is_zero_tensor(tensor: Any) -> bool:
    """Autograd's zeros that have no memory."""
    return bool(tensor._is_zerotensor())


def write_count(tensor: Any) -> int:
    """It rises with each write in place. An inference tensor has none."""
    return int(tensor._version)


def has_backward_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks)


def stored_entry_count(sparse: Any) -> int:
    """`values()` refuses a tensor that is not coalesced."""
    return int(sparse._nnz())


def lazily_negated(tensor: Any) -> Any:
    """`is_neg` is public, but nothing public sets the bit on a real tensor."""
    return torch._neg_view(tensor)


def leaf_of_class(cls: type, tensor: Any) -> Any:
    """`as_subclass` gives a view, and autograd restricts writes to views."""
    return torch.Tensor._make_subclass(cls, tensor)


def without_subclass_overrides() -> Any:
    """A context in which no `__torch_function__` of a subclass runs."""
    return torch._C.DisableTorchFunctionSubclass()


def tree_leaves(value: Any) -> list[Any]:
    """It knows the containers that libraries have registered, and Dynamo can trace it."""
    leaves: list[Any] = torch.utils._pytree.tree_leaves(value)
    return leaves


# Shortcuts for warm calls. Each gives `None` where it is missing, and then the public way is used.


def cpu_allocator() -> Any:
    """`(shape, strides, dtype) -> tensor`. It skips the dispatcher, most of `torch.empty`."""
    return getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)


def raw_stream_getter() -> Any:
    """`(device index) -> handle`. The public way builds a `Stream`, in several microseconds."""
    return getattr(torch._C, "_cuda_getCurrentRawStream", None)


# The CPU backend.


def extension_path() -> str:
    """The loaded library through which PyTorch's OpenMP runtime can be found."""
    return str(torch._C.__file__)


def onednn_supports(dtype: str) -> bool:
    """For `"bfloat16"` or `"float16"`. `torch.backends` does not say."""
    short_name = "bf16" if dtype == "bfloat16" else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{short_name}_supported")())


# Convolution layers.

# The method that gets the weights after a subclass's `forward` has changed them.
CONV_METHOD = "_conv_forward"
# The method by which `DataParallel` copies a layer. It has no public hook.
REPLICATE_METHOD = "_replicate_for_data_parallel"


def padding_for_pad(layer: Any) -> Any:
    """The layer's own padding, `"same"` included, in the order of `functional.pad`."""
    return layer._reversed_padding_repeated_twice


def output_padding(layer: Any, input: Any, output_size: list[int] | None) -> Any:
    """What makes a transposed layer give `output_size`. It raises PyTorch's own errors."""
    options = layer.stride, layer.padding, layer.kernel_size, len(layer.kernel_size)
    return layer._output_padding(input, output_size, *options, layer.dilation)
