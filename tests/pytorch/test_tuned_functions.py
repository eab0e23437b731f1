import dataclasses
import doctest
import os
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

import rudatune.testing  # noqa: E402
from rudatune.torch import tuned  # noqa: E402
from tests.scripted import statuses  # noqa: E402


def random(*shape, **options):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_(options.get("grad", False))


class Identity(torch.autograd.Function):
    """Its backward pass is whatever it is given."""

    @staticmethod
    def forward(context, x, backward):
        context.function = backward
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.function(gradient), None


def linear(decorator=tuned, **options):
    @decorator(**options)
    def project(x, weight, *, scale=1):
        return x @ weight * scale

    @project.candidate
    def transposed(x, weight, *, scale=1):
        return (weight.T @ x.T).T * scale

    return project


def with_backward(function, name, backward):
    def candidate(x, weight, *, scale=1):
        return x @ Identity.apply(weight, backward) * scale

    function.candidate(candidate, name=name)
    return function


def test_a_wrong_or_broken_backward_pass_is_out_only_where_gradients_are_needed(warned):
    project = with_backward(linear(), "doubles", lambda gradient: 2 * gradient)
    project = with_backward(project, "raises", lambda gradient: 1 / 0)
    x, weight = random(4, 6, grad=True), random(6, 3)
    assert set(statuses(project.tune(x, weight)).values()) == {"ok"}
    found = statuses(project.tune(x, weight.requires_grad_()))
    assert list(found.values()) == ["ok", "ok", "wrong", "failed"]
    assert "the gradient of inputs[1]" in warned()[0]
    with torch.no_grad():
        assert set(statuses(project.tune(x, weight)).values()) == {"ok"}


def test_an_error_that_an_even_cotangent_would_hide_is_found():
    @tuned
    def softmax(x):
        return x.softmax(-1)

    softmax.candidate(lambda x: Identity.apply(x.softmax(-1), lambda g: g.flip(-1)), name="flips")
    softmax.candidate(lambda x: x.exp() / x.exp().sum(-1, keepdim=True), name="plain")
    assert list(statuses(softmax.tune(random(5, 8, grad=True))).values()) == ["ok", "wrong", "ok"]


def test_the_backward_pass_is_timed():
    device, project = rudatune.testing.FakeDevice(), tuned(lambda x: x.clone(), name="copy")
    for name, forward, backward in [("quick start", 1, 9), ("quick in all", 3, 3)]:

        def candidate(x, forward=forward, backward=backward):
            device.spend(forward)
            return Identity.apply(x, lambda gradient: (device.spend(backward), gradient)[1])

        project.candidate(candidate, name=name)
    trials = project.tuner.tune(device, project.tunables, (random(4, grad=True),)).trials
    assert [trial.seconds for trial in trials[1:]] == [10, 6]


def test_grad_mode_and_autocast_are_in_the_key():
    project, x, weight = linear(), random(4, 6), random(6, 3, grad=True)
    assert project.tune(x, weight).key[-3:] == (True, ("weight",), None)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert project.lookup(x, weight) is None
        key = project.tune(x, weight).key
    assert (key.scale, key.grad_enabled, key.needs_grad, key.autocast) == (1, 0, (), torch.bfloat16)
    with torch.inference_mode():
        assert linear(key=lambda x, w, scale: len(x)).tune(x, weight).key == (4, False, (), None)


def test_under_autocast_gradients_are_held_to_its_precision():
    project = with_backward(linear(), "rounds", lambda gradient: gradient * 1.004)
    project = with_backward(project, "doubles", lambda gradient: gradient * 2)
    with torch.autocast("cpu", torch.bfloat16):
        found = statuses(project.tune(random(4, 6), random(6, 3, grad=True)))
    assert list(found.values()) == ["ok", "ok", "ok", "wrong"]


@pytest.mark.parametrize("read_only", [(), ("x", "weight")])
def test_trials_leave_no_gradient_call_no_hook_and_draw_no_number(read_only):
    project, weight, calls = linear(read_only=read_only), random(6, 6, grad=True), []
    x = weight.exp()  # its graph has to survive the trials
    x.retain_grad()
    for tensor in (x, weight):
        tensor.register_hook(calls.append)
    state = torch.get_rng_state()
    result = project(x, weight)
    assert (x.grad, weight.grad, calls) == (None, None, [])
    assert torch.equal(state, torch.get_rng_state())
    assert set(statuses(project.lookup(x, weight)).values()) == {"ok"}
    (got,) = torch.autograd.grad(result.sum(), weight)
    torch.testing.assert_close(got, *torch.autograd.grad((weight.exp() @ weight).sum(), weight))


def test_the_authors_check_sees_the_plain_result_and_gradients_are_still_checked():
    seen = []

    def check(key, got, want):
        seen.append((key, got.result.shape, len(got.inputs)))
        return torch.allclose(got.result, want.result, atol=1e-4)

    project = linear(check=check, key=lambda x, weight, scale: "mine")
    with_backward(project, "doubles", lambda gradient: 2 * gradient)
    decision = project.tune(random(4, 6), random(6, 3, grad=True))
    assert list(statuses(decision).values()) == ["ok", "ok", "wrong"]
    assert "the gradient of inputs[1]" in decision.trials[2].reason
    assert set(seen) == {("mine", (4, 3), 3)}


def test_gradients_are_checked_through_containers_and_writes_in_place():
    @tuned
    def scale(total, parts):
        total.mul_(parts["a"][0])

    @scale.candidate
    def doubles(total, parts):
        total.mul_(Identity.apply(parts["a"][0], lambda gradient: 2 * gradient))

    scale.candidate(lambda total, parts: total.copy_(total.clone() * parts["a"][0]) is None or None)
    decision = scale.tune(random(4, grad=True) + 1, {"a": [random(1, grad=True)]})
    assert list(statuses(decision).values()) == ["ok", "wrong", "ok"]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(random(6, 3))

    @tuned
    def forward(self, x):
        return x @ self.weight

    @forward.candidate
    def doubles(self, x):
        return x @ Identity.apply(self.weight, lambda gradient: 2 * gradient)


def test_a_modules_parameters_have_their_gradients_checked_and_left_alone(warned):
    layer, x = Layer(), random(4, 6)
    layer(x)
    assert (layer.weight.grad, statuses(layer.forward.lookup(x))["doubles"]) == (None, "wrong")
    assert len(warned()) == 1


@pytest.mark.slow
def test_with_isolate_a_crash_in_the_backward_pass_costs_only_its_candidate():
    project = with_backward(linear(isolate=120), "crashes", lambda gradient: os._exit(3))
    decision = project.tune(random(4, 6), random(6, 3, grad=True))
    assert list(statuses(decision).values()) == ["ok", "ok", "failed"]


LIBRARY = """
import rudatune.torch

@rudatune.torch.tuned
def square(x):
    return x @ x

@square.candidate
def half(x):
    return x @ x.detach()
"""


def test_a_recorded_miss_is_tuned_with_its_grad_mode_and_autocast(cli):
    Path("squares.py").write_text(LIBRARY)
    sys.path.insert(0, str(Path.cwd()))
    square, x = __import__("squares").square, random(4, 4, grad=True)
    contexts = [torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)]
    for context in contexts:
        with rudatune.configure(mode="off", record="misses.jsonl"), context():
            square(x)
    assert "2 tuned" in cli("tune", "misses.jsonl", "--sets", "squares").out
    for context, status in zip(contexts, ["ok", "wrong"], strict=True):
        with context():
            assert statuses(square.lookup(x))["half"] == status
    del sys.modules["squares"]


def exported(function, strict):
    class Model(torch.nn.Module):
        def forward(self, x, weight):
            return function(x, weight)

    return lambda *inputs: torch.export.export(Model(), inputs, strict=strict).module()(*inputs)


def compiled(**options):
    return lambda function: torch.compile(function, backend="aot_eager", **options)


TRANSFORMS = {
    "compile": compiled(),
    "fullgraph": compiled(fullgraph=True),
    "dynamic": compiled(fullgraph=True, dynamic=True),
    "export": lambda function: exported(function, strict=False),
    "strict export": lambda function: exported(function, strict=True),
    "checkpoint": lambda f: lambda *inputs: checkpoint(f, *inputs, use_reentrant=False),
    "reentrant": lambda f: lambda *inputs: checkpoint(f, *inputs, use_reentrant=True),
    "vmap": lambda f: lambda x, w: torch.vmap(f, (0, None))(x[None], w)[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("decorator", [rudatune.tuned, tuned], ids=["plain", "torch"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_it_trains_under_pytorchs_transforms(decorator, transform, is_warm):
    torch.compiler.reset()
    project = linear(decorator)
    project.candidate(lambda x, weight, scale: x @ weight + 1, name="wrong")
    x, weight = random(4, 6), random(6, 3, grad=True)
    if is_warm:
        project(x, weight)
    result = TRANSFORMS[transform](lambda x, weight: project(x, weight, scale=1).sin())(x, weight)
    result.sum().backward()
    torch.testing.assert_close(result, (x @ weight).sin())
    torch.testing.assert_close(weight.grad, x.T @ (x @ weight).cos())
    decision = project.lookup(x, weight)
    assert decision is None or list(statuses(decision).values()) == ["ok", "ok", "wrong"]
    assert decision or transform not in ("compile", "checkpoint", "reentrant")


@dataclasses.dataclass(frozen=True)
class Rows:
    count: int


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["compile", "fullgraph", "export"])
@pytest.mark.parametrize(
    "key", [None, lambda x, weight, scale: Rows(len(x))], ids=["default", "own"]
)
def test_a_stored_winner_is_what_is_traced_and_it_may_refuse(transform, key):
    torch.compiler.reset()
    project, x, weight = linear(key=key), random(4, 6), random(6, 3)

    @project.candidate(space={"mark": [1, 2]}, when=lambda x, weight, scale: scale > 0.5)
    def marked(x, weight, *, scale, mark):
        return x @ weight + mark

    def both(x, weight):
        return project(x, weight, scale=1.0) + project(x, weight, scale=0.0)

    project.tuner.pin("cpu", project.tunables, (x, weight, 1.0), "marked[mark=2]")
    torch.testing.assert_close(TRANSFORMS[transform](both)(x, weight), x @ weight + 2)
    if transform == "compile":
        assert torch._dynamo.explain(both)(x, weight).graph_break_count == 0


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_keeps_its_dynamic_sizes(strict):
    if strict and torch.__version__ < "2.10":
        pytest.xfail("with dynamic sizes, strict export needs `forward` to be a plain method")
    layer, shapes = Layer(), ({0: torch.export.Dim("rows", min=2, max=1000)},)
    program = torch.export.export(layer, (random(4, 6),), dynamic_shapes=shapes, strict=strict)
    torch.testing.assert_close(program.module()(random(99, 6)), random(99, 6) @ layer.weight)


@pytest.mark.slow
def test_sizes_that_become_dynamic_are_still_tuned():
    torch.compiler.reset()
    project, weight = linear(), random(6, 3)
    function = compiled()(lambda x: project(x, weight).sin())
    for rows in (4, 20, 100):
        torch.testing.assert_close(function(x := random(rows, 6)), (x @ weight).sin())
    assert project.tuner.stats.tunings == 3


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_module_with_a_tuned_forward_compiles(fullgraph):
    torch.compiler.reset()
    layer, x = Layer(), random(4, 6)
    torch.testing.assert_close(compiled(fullgraph=fullgraph)(layer)(x), x @ layer.weight)


def test_meta_tensors_run_untuned():
    project = linear()
    assert project(torch.empty(4, 6, device="meta"), torch.empty(6, 3, device="meta")).is_meta
    assert project.tuner.stats.tunings == 0


def test_the_docstrings_example_runs():
    (example,) = doctest.DocTestFinder().find(tuned)
    assert doctest.DocTestRunner().run(example)[:2] == (0, 4)
