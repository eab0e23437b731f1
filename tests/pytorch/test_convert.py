"""Converted layers and the tuned functions, against PyTorch's own."""

import copy
import gc
import io
import itertools
import runpy
import weakref
from pathlib import Path

import pytest

import rudatune
from rudatune import ops
from rudatune.ops.convolution import conv_call
from rudatune.testing import each_candidate

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from rudatune.torch import conv1d, conv2d, conv3d, convert  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples"
LAYERS = {
    "plain": (lambda: nn.Conv2d(4, 6, 3, 2, 1), (2, 4, 7, 6)),
    "pointwise": (lambda: nn.Conv2d(4, 6, 1, bias=False), (2, 4, 1, 1)),
    "one channel": (lambda: nn.Conv2d(1, 6, 3), (2, 1, 5, 5)),
    "same, even kernel": (
        lambda: nn.Conv2d(4, 6, (4, 3), padding="same", dilation=3),
        (2, 4, 7, 6),
    ),
    "valid, groups": (lambda: nn.Conv2d(4, 6, 3, padding="valid", groups=2), (2, 4, 7, 6)),
    "reflect": (lambda: nn.Conv2d(4, 6, 3, padding=(1, 2), padding_mode="reflect"), (2, 4, 7, 6)),
    "circular": (lambda: nn.Conv1d(4, 6, 4, padding="same", padding_mode="circular"), (2, 4, 9)),
    "unbatched": (lambda: nn.Conv2d(4, 6, 3), (4, 7, 6)),
    "volume": (lambda: nn.Conv3d(4, 6, (3, 1, 2), (1, 2, 1), 1), (2, 4, 3, 5, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, (1, 0), groups=2), (2, 4, 5, 4)),
    "transposed, unbatched": (lambda: nn.ConvTranspose1d(4, 6, 3, 3, dilation=2), (4, 5)),
    "transposed volume": (lambda: nn.ConvTranspose3d(4, 2, 2, 2, bias=False), (1, 4, 2, 3, 2)),
}


@pytest.fixture(autouse=True)
def passes(warm_kernels, monkeypatch):
    """The passes that reach the operations. They run untuned, which is quicker."""
    seen, execute = [], ops.TUNER.execute

    def noting(device, tunables, inputs, **options):
        seen.append(inputs[-2].conv_pass)
        return execute(device, tunables, inputs, **options)

    monkeypatch.setattr(ops.TUNER, "execute", noting)
    torch.manual_seed(0)
    with rudatune.configure(mode="off"):
        yield seen


def last(value, axes=2):
    formats = {2: torch.channels_last, 3: torch.channels_last_3d}
    return value.to(memory_format=formats[axes]) if axes in formats else value


def output_and_gradients(model, x):
    x = x.detach().requires_grad_()
    y = model(x).relu_()
    return y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


def assert_same(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def steps(tensor):
    return [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def small_model():
    layers = nn.Conv2d(3, 8, 3, padding="same"), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2, 2)
    return last(nn.Sequential(*layers))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_converted_layer_gives_the_same_values_gradients_and_format(name, channels_last, passes):
    make, shape = LAYERS[name]
    theirs, x = make(), torch.randn(shape)
    if channels_last:
        theirs = last(theirs, axes := len(theirs.kernel_size))
        x = last(x, axes) if x.dim() == axes + 2 else x
    ours = convert(copy.deepcopy(theirs))
    got, want = output_and_gradients(ours, x), output_and_gradients(theirs, x)
    assert sorted(passes) == ["dgrad", "forward", "wgrad"]
    assert_same(got, want)
    assert list(map(steps, got)) == list(map(steps, want))
    with torch.inference_mode():
        assert_same(ours(x), theirs(x))
    assert len(passes) == 4


def test_a_converted_model_keeps_its_state_hooks_and_types_and_can_be_copied(passes):
    model, x, calls = small_model(), torch.randn(2, 3, 5, 5), []
    nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    want, names, parameters = model(x), list(model.state_dict()), list(model.parameters())
    with model[0].register_forward_hook(lambda *_: calls.append(1)):
        assert convert(convert(model)) is model
        assert_same(model(x), want)
    assert (calls, list(model.state_dict()), type(model[2])) == ([1], names, nn.ConvTranspose2d)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    nn.utils.parametrize.remove_parametrizations(model[0], "weight")
    torch.save(model, file := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.zeros_(model[2].weight)
    for each in copies:
        passes.clear()
        assert_same(each(x), want)
        assert passes == ["forward", "dgrad"]
    assert model[2](torch.ones(8, 2, 2), output_size=(5, 4)).shape == (4, 5, 4)


def with_channels_last(shape, is_last, dtype=torch.float32):
    last = torch.randn(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)
    return last if is_last else last.contiguous()


@pytest.mark.parametrize("kind", ["Conv1d", "Conv3d", "ConvTranspose1d", "ConvTranspose3d"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_results_and_gradients_have_the_strides_that_pytorch_gives(kind, dtype, monkeypatch):
    # Any candidate's result has its task's strides, and this one has nothing to compile.
    monkeypatch.setattr(
        ops.TUNER, "execute", lambda _, s, inputs, **__: s._spec.reference.fn(*inputs)
    )
    axes = int(kind[-2])
    sizes = [(1, 4, 5, 5, 5), (2, 4, 5, 5, 5), (1, 4, 72, 72, 5)][: axes if axes == 3 else 2]
    flags = [False, True]
    for shape, kernel, groups, x_last, weight_last in itertools.product(
        sizes, [1, 2, 4], [1, 2], flags, flags
    ):
        if shape[2] > 5 and (kernel, groups, x_last) != (1, 1, True):
            continue
        theirs = getattr(nn, kind)(4, 4, kernel, groups=groups, dtype=dtype)
        theirs.weight.data = with_channels_last(theirs.weight.shape, weight_last, dtype)
        x = with_channels_last(shape[: axes + 2], x_last, dtype)
        got, want = (output_and_gradients(m, x) for m in (convert(copy.deepcopy(theirs)), theirs))
        assert list(map(steps, got)) == list(map(steps, want)), (theirs, x.shape, x.stride())


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("kernel", [1, 3])
def test_every_candidate_runs_a_layer_and_its_backward_passes(kernel, channels_last):
    theirs = nn.Conv2d(16, 32, kernel, padding=kernel // 2)
    x = with_channels_last((2, 16, 6, 7), channels_last)
    ours, want = convert(copy.deepcopy(theirs)), output_and_gradients(theirs, x)
    x.requires_grad_()
    calls = [lambda: ours(x).relu_()]
    # Only one of the input and the weight needs a gradient, so that each graph has one pass.
    for tensors in (x, ours.weight.detach()), (x.detach(), ours.weight):
        loss = conv2d(*tensors, ours.bias, padding=kernel // 2).relu().square().sum()
        wanted = [each for each in tensors if each.requires_grad]
        calls.append(lambda y=loss, t=wanted: torch.autograd.grad(y, t, retain_graph=True)[0])
    for call, expected in zip(calls, want, strict=False):
        results = dict(each_candidate(call))
        assert {"fallback", "torch"} < results.keys()
        for name, got in results.items():
            assert_same(got, expected, 1e-3)
            assert got.stride() == results["fallback"].stride(), name


def test_the_rival_is_pytorchs_own_call_on_the_callers_tensors(monkeypatch):
    layer, x, seen = convert(nn.Conv2d(4, 6, 3)), torch.randn(2, 4, 5, 5), []
    convolution = torch.convolution

    def noting(*arguments):
        seen.extend([*arguments[:3], result := convolution(*arguments)])
        return result

    monkeypatch.setattr(torch, "convolution", noting)
    with torch.no_grad():
        y = layer(x)  # untuned, in the default format
    assert list(map(id, seen)) == list(map(id, [x, layer.weight, layer.bias, y]))


def pin_passes(layer, x, **winners):
    """Runs a training step untuned, and pins a winner for each of its passes."""
    execute = ops.TUNER.execute

    def pinning(device, tunables, inputs, **options):
        ops.TUNER.pin(device, tunables, inputs, winners.get(inputs[-2].conv_pass, "torch"))
        return execute(device, tunables, inputs, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops.TUNER, "execute", pinning)
        output_and_gradients(layer, x)


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("ours_wins", [None, "forward", "dgrad", "wgrad"])
def test_a_layer_is_left_to_pytorch_only_where_that_has_won_every_pass(
    ours_wins, functional, passes
):
    theirs, x = nn.Conv2d(4, 6, 3), torch.randn(2, 4, 5, 5)
    ours = convert(copy.deepcopy(theirs))
    if functional:
        ours.forward = lambda x: conv2d(x, ours.weight, ours.bias)
    with rudatune.configure(mode="frozen"):
        pin_passes(ours, x, **{ours_wins or "none": "fallback"})
        for _ in range(2):
            output_and_gradients(ours, x)
        passes.clear()
        results = zip(output_and_gradients(ours, x), output_and_gradients(theirs, x), strict=True)
        for got, want in results:
            assert_same(got, want)
        assert passes == (["forward", "dgrad", "wgrad"] if ours_wins else [])
        with torch.no_grad():
            ours(x)
            passes.clear()
            ours(x)
            assert passes == ["forward"] * (ours_wins == "forward")
            passes.clear()
            ours(last(x))  # another kind of call
            assert passes == ["forward"]


def test_a_layer_that_was_left_to_pytorch_follows_a_new_winner(passes):
    layer, x = convert(nn.Conv2d(4, 6, 3)), torch.randn(2, 4, 5, 5)
    with rudatune.configure(mode="frozen"):
        pin_passes(layer, x)
        for _ in range(2):
            output_and_gradients(layer, x)
        ops.TUNER.clear()
        pin_passes(layer, x, wgrad="fallback")
        passes.clear()
        output_and_gradients(layer, x)
    assert passes == ["forward", "dgrad", "wgrad"]


def test_under_the_deterministic_flag_pytorch_answers_unless_a_winner_is_pinned(request):
    theirs, x = last(nn.Conv2d(16, 16, 3, bias=False)), last(torch.randn(2, 16, 9, 9))
    ours, before = convert(copy.deepcopy(theirs)), ops.TUNER.stats.tunings
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    with rudatune.configure(mode="tune"), torch.no_grad():
        assert torch.equal(ours(x), theirs(x))
        operands = x.movedim(1, -1), ours.weight.movedim(1, -1)
        ops.TUNER.pin(*conv_call("forward", *operands), "winograd[tile=4]")
        pinned = ops.conv_forward(*operands, algorithm="winograd[tile=4]").movedim(-1, 1)
        assert torch.equal(ours(x), pinned) and not torch.equal(pinned, theirs(x))
    assert ops.TUNER.stats.tunings == before


def test_a_result_stored_for_the_other_format_answers_in_strict():
    theirs, x = nn.Conv3d(4, 4, 2, bias=False), with_channels_last((1, 4, 3, 3, 3), True)
    weights = theirs.weight.detach().movedim(1, -1).contiguous()
    with rudatune.configure(mode="strict"), torch.no_grad():
        ours = convert(copy.deepcopy(theirs))
        with pytest.raises(rudatune.NotTuned):
            ours(x)
        ops.TUNER.pin(*conv_call("forward", x.movedim(1, -1), weights), "fallback")
        assert_same(ours(x), theirs(x))
        assert ours(x).is_contiguous()


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_shallow_copy_follows_its_own_settings_and_shares_the_weights(kind, passes):
    layer, x = kind(4, 4, 3), torch.randn(1, 4, 8, 8)
    twins = [copy.copy(layer), copy.copy(convert(layer))]
    for twin in twins:
        twin.dilation = (2, 2)
    assert twins[1].weight is layer.weight
    del layer
    assert_same(twins[1](x), twins[0](x))
    assert len(passes) == 1


def test_a_parametrized_layers_deep_copy_uses_its_own_settings():
    layer, x = convert(nn.Conv2d(4, 4, 3)), torch.randn(1, 4, 8, 8)
    twin = copy.deepcopy(nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh()))
    twin.stride = (2, 2)
    assert_same(twin(x), layer(x)[..., ::2, ::2])


def test_a_dropped_model_is_freed_with_no_garbage_collection():
    model = convert(small_model())
    model(torch.randn(1, 3, 5, 5)).sum().backward()
    weights = [weakref.ref(each) for each in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


def test_the_flop_counter_counts_as_before():
    from torch.utils.flop_counter import FlopCounterMode

    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(2, 3, 5, 5)).sum().backward()
        return counter.get_total_flops()

    assert flops(convert(small_model())) == flops(small_model()) > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_as_for_the_original(dtype, passes):
    theirs, x = small_model(), torch.randn(2, 3, 5, 5)
    with torch.autocast("cpu", dtype):
        got, want = (output_and_gradients(m, x) for m in (convert(copy.deepcopy(theirs)), theirs))
    assert (got[0].dtype, got[1].dtype, len(passes)) == (dtype, torch.float32, 6)
    for ours, original in zip(got, want, strict=True):
        assert (ours - original).abs().max() <= 0.03 * original.abs().max()


def test_second_derivatives_are_right():
    shapes = (1, 2, 4, 3), (2, 1, 2, 2), (2,)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(lambda *t: conv2d(*t, [2, 1], 1, groups=2), tensors)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated")
def test_what_the_operators_cannot_run_goes_to_pytorch(passes):
    x, weight = torch.randn(2, 3, 5, 5), torch.randn(4, 3, 3, 3)
    dilated = nn.ConvTranspose2d(3, 4, 3, output_padding=1, dilation=2)
    assert_same(convert(copy.deepcopy(dilated))(x), dilated(x))

    def traced(conv):
        return torch.jit.trace(lambda a, w: conv(a, w), (x, weight), check_trace=False)(x, weight)

    for run in (
        lambda conv: conv(x.to(torch.complex64), weight.to(torch.complex64)),
        lambda conv: conv(x[:0], weight),
        lambda conv: conv(x.to("meta"), weight.to("meta")),
        *[traced] * hasattr(torch.jit, "trace"),  # PyTorch 2.16 has dropped it
        lambda conv: torch.vmap(conv, (0, None))(x, weight),
        lambda conv: torch.func.grad(lambda w: conv(x, w).sum())(weight),
        lambda conv: torch.func.jvp(lambda w: conv(x, w), (weight,), (weight,)),
    ):
        assert_same(run(conv2d), run(F.conv2d))
    assert not passes


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: conv2d(x[:, :2], w),
        lambda x, w: conv2d(x[:, :, :2], w),
        lambda x, w: conv2d(x, w.double()),
        lambda x, w: conv2d(x, w, x[0, 0, 0]),
        lambda x, w: conv2d(x, w, stride=2, padding="same"),
        lambda x, w: conv2d(x, w, padding=-1),
        lambda x, w: conv1d(x, w),
        lambda x, w: conv3d(x, w),
    ],
)
def test_bad_arguments_get_the_error_that_pytorch_gives(call):
    with pytest.raises(RuntimeError):
        call(torch.randn(2, 3, 5, 5), torch.randn(4, 3, 3, 3))


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_operators_pass_opcheck(channels_last):
    shapes = (2, 4, 7, 6), (6, 2, 3, 3), (2, 6, 4, 5), (6,)
    x, weight, y, bias = (torch.randn(shape, requires_grad=True) for shape in shapes)
    geometry = [2, 1], [1, 1, 0, 1], [1, 1], 2, channels_last
    torch.library.opcheck(torch.ops.rudatune.conv_forward, (x, weight, bias, *geometry))
    torch.library.opcheck(torch.ops.rudatune.conv_dgrad, (y, weight, list(x.shape), *geometry))
    torch.library.opcheck(torch.ops.rudatune.conv_wgrad, (x, y, list(weight.shape), *geometry))


@pytest.mark.slow
def test_one_whole_graph_serves_all_shapes_and_tunes_when_it_runs():
    theirs, graphs = small_model(), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours = convert(copy.deepcopy(theirs))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    before = ops.TUNER.stats.tunings
    with rudatune.configure(mode="tune", workers=1):
        for shape in (2, 3, 5, 6), (4, 3, 9, 7):
            x = last(torch.randn(shape))
            assert_same(output_and_gradients(compiled, x), output_and_gradients(theirs, x))
    assert ops.TUNER.stats.tunings == before + 12
    assert len(graphs) == 1
    assert graphs[0].count("torch.ops.rudatune.") == 2


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_holds_the_operators(strict, passes):
    theirs, free = small_model(), torch.export.Dim.DYNAMIC
    example, shapes = (last(torch.randn(2, 3, 5, 6)),), [{0: free, 2: free}]
    ours = convert(copy.deepcopy(theirs))
    program = torch.export.export(ours, example, dynamic_shapes=shapes, strict=strict)
    assert not passes
    x = last(torch.randn(3, 3, 8, 6))
    assert_same(program.module()(x), theirs(x))
    assert passes == ["forward", "dgrad"]


@pytest.mark.parametrize("converts", [False, True])
def test_the_pretrained_example_matches_on_a_model_with_no_download(converts, passes, capsys):
    layers = nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    runpy.run_path(str(EXAMPLES / "pretrained.py"))["compare"](model, size=32, convert=converts)
    assert passes == ["forward"] * 4
    assert "The logits match" in capsys.readouterr().out


def test_without_pytorch_the_import_names_the_extra(scripts):
    source = """
    import sys
    sys.modules["torch"] = None
    try:
        import rudatune.torch
    except ImportError as error:
        print(error)
    """
    assert "rudatune[torch]" in scripts.run(source)
