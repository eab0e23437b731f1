"""Trials see tensors as the caller has them, and leave no trace in autograd."""

import functools

import pytest

from rudatune import TunableSet, TuningError, get_device
from tests.scripted import Lab, one_key, statuses, stored_files, trial_of

torch = pytest.importorskip("torch")
F = torch.nn.functional


class Tagged(torch.Tensor):
    pass


def leaf():
    return torch.randn(8, requires_grad=True)


def parameter_with_grad():
    parameter = torch.nn.Parameter(torch.randn(8))
    parameter.grad, parameter.group = torch.randn(8), "decay"
    return parameter


def inference_tensor():
    with torch.inference_mode():
        return torch.randn(8)


def description(x):
    grad = x.grad if x.is_leaf else None
    flags = x.requires_grad, x.is_leaf, x.is_conj(), x.is_neg(), x.is_inference(), x.layout
    values = x.detach().to_dense().resolve_conj().resolve_neg().tolist()
    return repr((type(x), vars(x), flags, values, None if grad is None else grad.tolist()))


@pytest.mark.parametrize("read_only", [(), (0,)])
@pytest.mark.parametrize(
    "make",
    [
        leaf,
        lambda: leaf() * 2,
        parameter_with_grad,
        inference_tensor,
        lambda: torch.randn(8).as_subclass(Tagged),
        lambda: torch.randn(8, dtype=torch.complex64).conj(),
        lambda: torch.randn(8, dtype=torch.complex64).conj().imag,
        lambda: torch.eye(3).to_sparse().requires_grad_(),
    ],
)
def test_a_copy_has_the_class_attributes_gradient_and_flags_of_the_original(make, read_only):
    lab, x, seen = Lab(), make(), set()

    def probe(x):
        seen.add(description(x))
        return x * 2

    tunables = lab.set_of(TunableSet(one_key, read_only=read_only), a=(2, probe), b=(1, probe))
    assert lab.tune(tunables, x).winner == "b"
    assert seen == {description(x)}


def test_an_optimizers_step_is_taken_once_and_its_gradient_is_compared():
    def step(zero):
        def run(parameter):
            with torch.no_grad():
                parameter -= parameter.grad
                parameter.grad.mul_(zero)

        return run

    lab, parameter = Lab(), parameter_with_grad()
    want = parameter.detach() - parameter.grad
    assert (
        lab.runs(lab.set_of(a=(3, step(0)), b=(2, step(0)), c=(1, step(1))), parameter)[-1] == "b"
    )
    assert torch.equal(parameter, want) and not parameter.grad.any()


def test_an_activation_may_be_written_in_place_and_a_backward_in_a_trial_reaches_nobody():
    def run(x, weight):
        (x.relu_() * weight).sum().backward(retain_graph=True)

    lab, x, weight, hooked = Lab(), leaf(), leaf(), []
    weight.register_hook(hooked.append)
    tunables = lab.set_of(TunableSet(one_key, read_only=[1]), a=(2, run), b=(1, run))
    assert lab.tune(tunables, x * 1, weight).winner == "b"
    assert (x.grad, weight.grad, hooked) == (None, None, [])


@pytest.mark.parametrize("check", [None, lambda key, got, want: True])
@pytest.mark.parametrize(
    ("cuts", "words"),
    [
        (lambda x, w: (x * w).detach(), "does not require gradients"),
        (lambda x, w: x.detach() * w, "no gradient to inputs[0]"),
        (lambda x, w: x * w.data, "no gradient to inputs[1]"),
    ],
)
def test_a_candidate_that_cuts_the_graph_is_wrong(cuts, words, check):
    lab = Lab()
    tunables = lab.set_of(a=(3, torch.mul), b=(2, lambda x, w: w * x), cuts=(1, cuts))
    decision = lab.tune(tunables.with_check(check) if check else tunables, leaf() + 1, leaf())
    assert decision.winner == "b" and words in trial_of(decision, "cuts").reason


def test_so_is_one_that_cuts_off_a_parameter_of_a_module():
    lab, cuts = Lab(), lambda layer, x: F.linear(x, layer.weight.data, layer.bias)
    tunables = lab.set_of(a=(2, lambda layer, x: layer(x)), cuts=(1, cuts))
    decision = lab.tune(tunables, torch.nn.Linear(8, 2), leaf())
    assert "no gradient to inputs[0].weight" in trial_of(decision, "cuts").reason


def test_a_lazy_result_is_compared_by_its_values():
    lab, x = Lab(), torch.randn(8, dtype=torch.complex64)
    tunables = lab.set_of(a=(3, torch.conj), b=(2, torch.conj_physical), c=(1, torch.clone))
    assert statuses(lab.tune(tunables, x)) == {"a": "ok", "b": "ok", "c": "wrong"}


def test_float8_tensors_compare_as_floats():
    def gives(first):
        return lambda x: torch.tensor([first, 4]).to(torch.float8_e4m3fn)

    lab = Lab()
    tunables = lab.set_of(a=(3, gives(1.0)), b=(2, gives(1.125)), c=(1, gives(3.0)))
    assert statuses(lab.tune(tunables)) == {"a": "ok", "b": "ok", "c": "wrong"}


def test_trials_run_under_the_callers_grad_mode_and_autocast_but_not_its_hooks_or_modes():
    from torch.utils.flop_counter import FlopCounterMode

    lab, seen, packed, x = Lab(), set(), [], torch.randn(4, 4, requires_grad=True)

    def probe(x):
        seen.add((torch.is_grad_enabled(), (product := x @ x).dtype))
        return product

    tunables = lab.set_of(a=(2, probe), b=(1, probe))
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t)
    with torch.autocast("cpu"), hooks, FlopCounterMode(display=False) as counter:
        lab.execute(tunables, x)
    assert (seen, len(packed), counter.get_total_flops()) == ({(True, torch.bfloat16)}, 2, 128)
    seen.clear()
    with torch.inference_mode():
        lab.tune(tunables, x, force=True)
    assert seen == {(False, torch.float32)}


def freed():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore:The PyTorch API")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.masked.masked_tensor(torch.ones(8), torch.ones(8, dtype=torch.bool)),
        lambda: torch._efficientzerotensor(8),
        lambda: torch.nn.Parameter(freed()),
        freed,
    ],
)
def test_a_tensor_whose_memory_is_not_its_value_runs_untuned(make, warned, cache_dir):
    lab = Lab()
    assert lab.runs(lab.set_of(a=(2, len), b=(1, len)), make()) == ["a"]
    assert len(warned()) == 1 and not stored_files(cache_dir)


def test_a_device_that_cannot_be_timed_runs_untuned_with_one_warning(warned):
    assert get_device(torch.device("cpu")) is get_device(torch.ones(1).to_sparse())
    lab = Lab()
    tunables = lab.set_of(TunableSet(abs), a=2, b=1)
    for n in range(3):
        lab.tuner.execute(torch.device("mps"), tunables, (n,))
    assert lab.calls == ["a"] * 3
    assert ["mps:0 cannot be timed" in message for message in warned()] == [True]
    with pytest.raises(TuningError, match="cannot be timed"):
        lab.tuner.tune(torch.device("xpu", 1), tunables, (1,))


def transformer_run(lab, checkpointing):
    """The losses and gradients of two training steps, and the random state at the end."""
    from torch.utils import checkpoint

    def attention(q, k, v):
        scores = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
        return F.dropout(scores, 0.1) @ v

    def einsum_attention(q, k, v):
        scores = (torch.einsum("btd,bsd->bts", q, k) * q.shape[-1] ** -0.5).softmax(-1)
        return torch.einsum("bts,bsd->btd", F.dropout(scores, 0.1), v)

    def norm(x, weight):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight

    attentions = lab.set_of(
        TunableSet(lambda q, k, v: q.dtype, name="attention"),
        plain=(3, attention),
        einsum=(2, einsum_attention),
        no_dropout=(1, F.scaled_dot_product_attention),
    )
    norms = lab.set_of(
        TunableSet(lambda x, weight: torch.is_grad_enabled(), name="norm", read_only=[1]),
        plain=(3, norm),
        fused=(2, lambda x, weight: F.layer_norm(x, weight.shape, weight)),
        detached=(1, lambda x, weight: norm(x, weight.detach())),
    )

    def block(layer, x):
        q, k, v = layer["qkv"](lab.execute(norms, x, layer["scale"].weight)).chunk(3, -1)
        x = x + lab.execute(attentions, q, k, v)
        return x + F.dropout(layer["mlp"](x).relu(), 0.1)

    def save_products(context, op, *args, **kwargs):
        policy = checkpoint.CheckpointPolicy
        return policy.MUST_SAVE if op is torch.ops.aten.bmm.default else policy.PREFER_RECOMPUTE

    options = {"use_reentrant": checkpointing == "reentrant"}
    if checkpointing == "selective":
        contexts = checkpoint.create_selective_checkpoint_contexts
        options["context_fn"] = functools.partial(contexts, save_products)
    torch.manual_seed(0)
    nn, seen = torch.nn, []
    parts = lambda: {"scale": nn.RMSNorm(16), "qkv": nn.Linear(16, 48), "mlp": nn.Linear(16, 16)}  # noqa: E731
    model = nn.ModuleList([nn.Linear(4, 16), nn.ModuleDict(parts()), nn.ModuleDict(parts())])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        with torch.autocast("cpu"):
            x = model[0](torch.randn(2, 6, 4)).float()
            for layer in model[1:]:
                run = functools.partial(block, layer)
                x = checkpoint.checkpoint(run, x, **options) if checkpointing else run(x)
        optimizer.zero_grad()
        (loss := x.square().mean()).backward()
        seen += [loss.item(), *(parameter.grad.tolist() for parameter in model.parameters())]
        optimizer.step()
    return seen, torch.get_rng_state().tolist()


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant", "selective"])
def test_a_transformers_cold_run_equals_its_warm_run_bit_for_bit(checkpointing):
    cold, warm = Lab(), Lab()
    assert transformer_run(cold, checkpointing) == transformer_run(warm, checkpointing)
    assert (cold.tuner.stats.tunings >= 2, warm.tuner.stats.tunings) == (True, 0)
    assert set(warm.calls) - {"detached"} == {"einsum", "fused"}  # that one, only with no grad
