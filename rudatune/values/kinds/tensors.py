"""PyTorch's tensors that are more than their bytes."""

from __future__ import annotations

from typing import Any

import torch

from rudatune import torch_internals as internals
from rudatune.devices.arrays.torch_arrays import adapter_for_tensor, has_own_dispatch, is_traced
from rudatune.devices.device import GPU_KINDS
from rudatune.values.kind import TRACED, UNCOPYABLE, UNTIMEABLE, Kind, Parts
from rudatune.values.kinds.buffers import RandomGenerator
from rudatune.values.kinds.sparse import compared_entries, random_entries


class _AsNonLeaf(torch.autograd.Function):  # type: ignore[misc]
    """Gives a tensor a history. A leaf that needs gradients would refuse writes in place."""

    @staticmethod
    def forward(context: Any, leaf: Any, hidden: list[Any]) -> Any:
        return hidden[0]

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[None, None]:
        return None, None


def _toggle_lazy_bits(tensor: Any, like: Any) -> Any:
    tensor = tensor.conj() if like.is_conj() else tensor
    return internals.lazily_negated(tensor) if like.is_neg() else tensor


def _data_of(tensor: Any) -> Any:
    """A plain tensor on the same memory, outside autograd."""
    with internals.without_subclass_overrides():
        return torch.Tensor.detach(tensor)


def _grad_of(tensor: Any) -> Any:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


class _Tensor(Kind):
    """One with a class, attributes, a gradient, or a lazy conjugation or negation.

    Its memory is copied as a plain tensor's is, and the rest is put back around that.
    """

    is_array = True
    # Then it shares the caller's memory, but not its place in the caller's autograd graph.
    is_copied_if_read_only = True

    def parts(self, value: Any) -> Parts:
        data = _toggle_lazy_bits(_data_of(value), value)
        return [("", data), (".grad", _grad_of(value)), (".__dict__", vars(value))]

    def build(self, like: Any, parts: list[Any]) -> Any:
        data, grad, attributes = parts
        with (
            torch.inference_mode(like.is_inference()),
            internals.without_subclass_overrides(),
        ):
            built = _toggle_lazy_bits(data, like).detach()
            if type(like) is not torch.Tensor:
                built = internals.leaf_of_class(type(like), built)
            if like.requires_grad:
                leaf = (built if like.is_leaf else torch.zeros(())).requires_grad_()
                built = built if like.is_leaf else _AsNonLeaf.apply(leaf, [built])
            if like.retains_grad:
                built.retain_grad()
            if grad is not None:
                built.grad = grad
        vars(built).update(attributes)
        return built

    def contents(self, value: Any) -> Parts:
        values: Parts = [("", _data_of(value).resolve_conj().resolve_neg())]
        return values if (grad := _grad_of(value)) is None else [*values, (".grad", grad)]

    def outline(self, value: Any) -> Any:
        return self.contents(value)[0][1]

    def make_up(self, cls: type, outline: Any) -> Any:
        return outline


class _NotStrided(Kind):
    """A sparse, quantized, nested or oneDNN tensor."""

    is_array = True

    def build(self, like: Any, parts: list[Any]) -> Any:
        return like.clone()

    def contents(self, value: Any) -> Parts:
        form: Parts = [(".layout", str(value.layout)), (".dtype", str(value.dtype))]
        if value.is_nested:
            return [*form, (".unbind()", value.unbind())]
        if value.is_quantized or value.is_mkldnn:
            return [*form, ("[:]", value.dequantize() if value.is_quantized else value.to_dense())]
        entries = (value if value.is_sparse else value.to_sparse_coo()).coalesce().cpu()
        values = entries.values()
        if values.dtype is torch.bfloat16:  # NumPy has no such dtype
            return [*form, (".indices()", entries.indices()), (".values()", values)]
        coordinates = entries.indices().numpy()
        return [*form, *compared_entries(tuple(value.shape), coordinates, values.numpy())]

    def outline(self, value: Any) -> Any:
        if value.layout not in _MADE_UP_LAYOUTS.values():
            return None
        count = min(internals.stored_entry_count(value), value.shape.numel())
        return tuple(value.shape), count, value.dtype, str(value.layout)

    def make_up(self, cls: type, outline: Any) -> Any:
        shape, count, dtype, layout = outline
        coordinates, values = map(torch.from_numpy, random_entries(shape, count))
        made = torch.sparse_coo_tensor(coordinates, values.to(dtype), shape, check_invariants=True)
        return made.coalesce().to_sparse(layout=_MADE_UP_LAYOUTS[layout])


class _AnyTensor(Kind):
    """Makes up recorded tensors, of which only the class is known."""

    def make_up(self, cls: type, outline: Any) -> Any:
        return (_NOT_STRIDED if isinstance(outline, tuple) else _TENSOR).make_up(cls, outline)


class _Generator(RandomGenerator):
    def build(self, like: Any, parts: list[Any]) -> Any:
        return torch.Generator(like.device).set_state(like.get_state())


_MADE_UP_LAYOUTS = {str(x): x for x in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}
_TENSOR, _NOT_STRIDED = _Tensor(), _NotStrided()


def kind_of_class(cls: type) -> Kind | None:
    if issubclass(cls, torch.Tensor):
        return _AnyTensor()
    return _Generator() if issubclass(cls, torch.Generator) else None


def kind_of_tensor(tensor: Any) -> Kind | None:
    """`None` for a plain tensor, whose bytes are all that there is to it."""
    if is_traced(tensor):
        return TRACED
    if has_own_dispatch(tensor) or isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        return UNCOPYABLE
    if not (tensor.is_cpu or tensor.device.type in GPU_KINDS):
        return UNTIMEABLE
    if (
        type(tensor) is not torch.Tensor
        or tensor.requires_grad
        or tensor.is_conj()
        or tensor.is_neg()
        or tensor.grad is not None
        or vars(tensor)
    ):
        return _TENSOR
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return _NOT_STRIDED
    return None if adapter_for_tensor(tensor) else UNCOPYABLE
