"""Each private name of PyTorch's that the package uses is there, and does what it is used for."""

from pathlib import Path

import numpy as np
import pytest

import rudatune
from rudatune.devices.arrays import is_stream, stream_handle

torch = pytest.importorskip("torch")
internals = pytest.importorskip("rudatune.torch_internals")


def under_fake_mode(call):
    with torch._subclasses.FakeTensorMode():
        call(torch.ones(2))


def under_export(call):
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: call(x)})()
    torch.export.export(model, (torch.ones(2),), strict=False)


def under_jit_trace(call):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript tracer")
    torch.jit.trace(call, torch.ones(2), check_trace=False)


# In the order of `TRACER_TESTS`.
TRACERS = [
    under_fake_mode,
    lambda call: torch.vmap(call)(torch.ones(2, 2)),
    under_export,
    torch.fx.symbolic_trace,
    under_jit_trace,
]


@pytest.mark.parametrize("number", range(len(internals.TRACER_TESTS)))
@pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated")
def test_each_tracer_is_noticed(number):
    test, seen = internals.TRACER_TESTS[number], []

    def call(x):
        seen.append((bool(test()), internals.is_tracing()))
        return x + 1

    call(0)
    TRACERS[number](call)
    assert seen == [(False, False), (True, True)]


def test_a_call_without_tensors_survives_the_loss_of_a_name(monkeypatch):
    monkeypatch.delattr(torch.fx._symbolic_trace, "is_fx_symbolic_tracing")
    monkeypatch.delattr(torch.utils._python_dispatch, "_disable_current_modes")
    monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    double = rudatune.tuned(lambda x: x * 2)
    double.candidate(lambda x: x + x, name="sum")
    assert double(np.arange(3)).tolist() == [0, 2, 4]
    assert [trial.status for trial in double.lookup(np.arange(3)).trials] == ["ok", "ok"]


def test_modes_and_hooks_are_set_aside_and_put_back():
    from torch.utils.flop_counter import FlopCounterMode

    x, saved = torch.ones(2, requires_grad=True), []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x)
    with FlopCounterMode(display=False), hooks:
        with internals.without_modes_and_saved_tensor_hooks():
            x.sin()
            assert not saved and not internals.has_dispatch_mode()
        x.sin()
        assert saved and internals.has_dispatch_mode()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated")
@pytest.mark.parametrize("tracer", [*TRACERS[:2], under_jit_trace])
def test_each_interceptor_is_noticed(tracer):
    seen = []

    def call(x):
        seen.append(internals.has_interceptor())
        return x + 1

    call(0)
    tracer(call)
    assert seen == [False, True]


def test_forward_mode_is_noticed():
    with torch.autograd.forward_ad.dual_level():
        assert internals.is_in_forward_ad() and internals.has_interceptor()
    assert not internals.is_in_forward_ad()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_dynamo_says_whether_the_graph_may_break(fullgraph):
    @torch.compiler.assume_constant_result
    def may_break():
        return internals.dynamo_may_break_the_graph()

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + may_break(), backend="eager", fullgraph=fullgraph)
    assert compiled(torch.zeros(())) == (not fullgraph)


def test_a_tensors_hidden_properties():
    x = torch.ones(2)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    assert type(fake) in internals.tracer_tensor_types()
    assert internals.is_fake_or_transformed(fake) and not internals.is_fake_or_transformed(x)
    assert internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert internals.write_count(x) + 1 == internals.write_count(x.add_(1))
    assert internals.stored_entry_count(torch.eye(3).to_sparse()) == 3
    assert internals.lazily_negated(x).is_neg()
    assert internals.tree_leaves({"a": [1, (2,)]}) == [1, 2]
    weight = internals.leaf_of_class(torch.nn.Parameter, x).requires_grad_()
    assert type(weight) is torch.nn.Parameter and not internals.has_backward_hooks(weight)
    weight.register_hook(print)
    assert internals.has_backward_hooks(weight)


def test_a_subclass_can_be_bypassed():
    tagged = torch.ones(2).as_subclass(type("Tagged", (torch.Tensor,), {}))
    with internals.without_subclass_overrides():
        assert type(tagged + 1) is torch.Tensor


def test_the_shortcuts_and_the_cpu_backend():
    assert internals.cpu_allocator()((2, 3), (1, 2), torch.float32).stride() == (1, 2)
    assert bool(internals.raw_stream_getter()) == torch.backends.cuda.is_built()
    assert Path(internals.extension_path()).is_file()
    if torch.backends.mkldnn.is_available():
        assert {internals.onednn_supports(x) for x in ("bfloat16", "float16")} <= {False, True}


def test_the_layers_methods():
    layer = torch.nn.Conv2d(1, 1, (3, 2), padding="same", padding_mode="reflect")
    assert list(internals.padding_for_pad(layer)) == [0, 1, 1, 1]
    assert hasattr(layer, internals.CONV_METHOD) and hasattr(layer, internals.REPLICATE_METHOD)
    transposed = torch.nn.ConvTranspose1d(1, 1, 3, stride=2)
    assert list(internals.output_padding(transposed, torch.ones(1, 1, 4), [10])) == [1]


def test_a_stream_of_pytorchs_needs_no_protocol(monkeypatch):
    """A real one cannot be made without a GPU. This has what that of PyTorch 2.9 has."""
    monkeypatch.setattr(torch.cuda, "Stream", type("Stream", (), {"cuda_stream": 77}))
    assert is_stream(torch.cuda.Stream()) and stream_handle(torch.cuda.Stream()) == 77
