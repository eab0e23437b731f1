"""The comparison tells right from wrong, and a result is the caller's own."""

import dataclasses
import types

import numpy as np
import pytest

from rudatune import TunableSet
from tests.scripted import Lab, one_key, ramp, statuses

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.standard_normal(4096, np.float32)
CENTRED = NOISE - NOISE.mean()


def verdict(reference, candidate, *inputs, **options):
    lab = Lab(store="memory")
    tunables = lab.set_of(TunableSet(one_key, **options), a=(2, reference), b=(1, candidate))
    return statuses(lab.tune(tunables, *inputs))["b"]


def conditioned(size, condition):
    u, v = (np.linalg.qr(RANDOM.standard_normal((size, size)))[0] for _ in "uv")
    return u * np.geomspace(1, 1 / condition, size) @ v


def by_qr(a, b):
    q, r = np.linalg.qr(a)
    return np.linalg.solve(r, q.T @ b)


def stepping(sign):
    def step(weights, gradient):
        weights += sign * 1e-3 * gradient

    return step


@pytest.mark.parametrize(
    ("reference", "candidate", "inputs"),
    [
        (np.sum, lambda x: x.reshape(-1, 32).sum(0).sum(), [CENTRED]),
        (np.sum, lambda x: np.cumsum(x)[-1], [CENTRED]),
        (lambda x: float(x.sum()), lambda x: float(np.cumsum(x)[-1]), [CENTRED]),
        (np.linalg.solve, by_qr, [conditioned(50, 1e8), NOISE[:50].astype(float)]),
        (stepping(-1), lambda w, g: np.copyto(w, (1e3 * w - g) / 1e3), [NOISE, NOISE[::-1] / 100]),
    ],
)
def test_rounding_is_not_called_wrong(reference, candidate, inputs):
    assert verdict(reference, candidate, *inputs) == "ok"


@pytest.mark.parametrize(
    ("reference", "candidate", "inputs"),
    [
        (stepping(-1), stepping(1), [NOISE, NOISE[::-1] / 100]),
        (np.sum, lambda x: x[1:].sum(), [CENTRED]),
        (lambda t: t + 0.25, lambda t: t + 0, [1.7e9 + np.arange(10.0)]),
        (lambda x: x * 2, lambda x: x * 2 * (x > 1e-3), [np.geomspace(1e-4, 1, 50, dtype="f4")]),
        (lambda x, out: np.add(x, x, out), lambda x, out: np.add(x, 1, out), [NOISE, NOISE * 1e30]),
        (np.sign, np.zeros_like, [np.float32([0, 0, 1, -1])]),
    ],
)
def test_a_small_error_is_not_hidden_by_large_values(reference, candidate, inputs):
    assert verdict(reference, candidate, *inputs) == "wrong"


def test_an_authors_tolerance_is_a_share_of_the_largest_value_also_in_place():
    assert verdict(stepping(-1), stepping(1), NOISE, NOISE[::-1] / 100, tolerance=1e-4) == "ok"


def test_a_mismatch_on_ties_proves_nothing_and_a_later_call_decides(warned):
    lab, x = Lab(), RANDOM.random(100)
    last_first = lambda x: len(x) - 1 - np.argsort(x[::-1], kind="stable")  # noqa: E731
    tunables = lab.set_of(a=(2, lambda x: np.argsort(x, kind="stable")), b=(1, last_first))
    assert lab.runs(tunables, np.round(x * 4) + 1)[-1] == "a"
    assert lab.runs(tunables, x)[-1] == "b"
    assert lab.runs(tunables, np.round(x[:99] * 4) + 1)[-1] == "a"
    assert (lab.runs(tunables, x), warned()) == (["b"], [])


def test_a_marginal_mismatch_affects_only_its_call(warned):
    lab = Lab()
    tunables = lab.set_of(a=(2, np.copy), b=(1, lambda x: x * (1.0002 if x[0] > 1 else 1)))
    lab.execute(tunables)
    assert [lab.runs(tunables, x)[-1] for x in (ramp(9) + 1, ramp(9))] == ["a", "b"]
    assert not warned()


@dataclasses.dataclass
class Pair:
    values: object


class Box:
    def __init__(self, values):
        self.values = values


WORKSPACES = [np.empty((4, 3), np.float32) for _ in range(2)]
WRAPPERS = {
    "bare": (lambda a: a, lambda r: r),
    "tuple": (lambda a: (1, a), lambda r: r[1]),
    "dict": (lambda a: {"a": [a]}, lambda r: r["a"][0]),
    "dataclass": (Pair, lambda r: r.values),
    "namespace": (lambda a: types.SimpleNamespace(values=a), lambda r: r.values),
    "object": (Box, lambda r: r.values),
}


def in_a_workspace(x):
    WORKSPACES.reverse()
    WORKSPACES[0][...] = x
    return WORKSPACES[0][:]


def read_only(x):
    return np.broadcast_to(x.copy(), x.shape)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("shortcut", [lambda x: x, in_a_workspace, np.asfortranarray, read_only])
def test_a_result_is_the_callers_own_and_has_the_references_layout(shortcut, wrapper):
    (wrap, unwrap), x = WRAPPERS[wrapper], ramp(12).reshape(4, 3)
    for lab in Lab(), Lab(), Lab(mode="strict"):
        tunables = lab.set_of(a=(2, lambda x: wrap(x.copy())), b=(1, lambda x: wrap(shortcut(x))))
        inputs = [x + n for n in range(4)]
        results = [unwrap(lab.execute(tunables, each)) for each in inputs]
        assert lab.calls[-1] == "b"
        for result, each in zip(results, inputs, strict=True):
            assert result.tolist() == each.tolist() and not np.shares_memory(result, each)
            assert result.flags.c_contiguous and result.flags.writeable


def test_a_view_stays_a_view_where_the_references_is_one():
    lab, x = Lab(), ramp(12).reshape(4, 3)
    tunables = lab.set_of(a=(2, np.ravel), b=(1, lambda x: x.reshape(-1)))
    assert np.shares_memory(lab.execute(tunables, x), x) and lab.calls[-1] == "b"
    assert not np.shares_memory(lab.execute(tunables, x.T), x)


def test_the_copy_is_part_of_the_candidates_time():
    lab = Lab()

    class Costly(np.ndarray):
        def copy(self):
            lab.device.spend(0.005)
            return np.array(self).view(Costly)

    tunables = lab.set_of(
        a=(2, lambda x: np.array(x).view(Costly)), b=(1, lambda x: x.view(Costly))
    )
    assert [trial.seconds for trial in lab.tune(tunables).trials] == [0.002, 0.006]


def test_a_candidate_may_not_return_the_list_that_the_reference_copies():
    assert verdict(sorted, lambda values: values, [1, 2, 3]) == "wrong"
