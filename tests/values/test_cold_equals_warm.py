"""For nested inputs of every kind, and any mix of candidates, a cold call equals a warm one."""

import importlib.util
import random
import sys
import types
from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scripted import Lab
from tests.values.holders import HOLDERS, Holder

NESTINGS = {
    "tuple": (tuple, list),
    "list": (list, list),
    "dict": (lambda parts: dict(enumerate(parts)), lambda value: list(value.values())),
    "deque": (deque, list),
    "namespace": (lambda parts: types.SimpleNamespace(parts=parts), lambda value: value.parts),
}


def installed_holders():
    found = {}
    for name, make in HOLDERS.items():
        try:
            found[name] = make()
        except pytest.skip.Exception:
            continue
    found["long list"] = Holder(lambda values: values * 20, lambda value: value)
    if importlib.util.find_spec("jax"):
        import jax.numpy as jnp

        found["jax"] = JaxHolder(lambda values: [jnp.array(values)], lambda value: value[0])
    return found


class JaxHolder(Holder):
    def add(self, value, amount):
        value[0] = value[0] + int(amount)


def build(holders, plan):
    kind, parts = plan
    if isinstance(parts, tuple):
        return holders[kind].make(list(parts))
    return NESTINGS[kind][0]([build(holders, part) for part in parts])


def leaves(holders, plan, value):
    kind, parts = plan
    if isinstance(parts, tuple):
        yield holders[kind], value
    else:
        for part, inner in zip(parts, NESTINGS[kind][1](value), strict=True):
            yield from leaves(holders, part, inner)


def seed(number):
    random.seed(number)
    np.random.seed(number)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(number)


def draw(generator):
    drawn = [random.randrange(3), int(np.random.randint(3)), int(generator.integers(3))]
    if torch := sys.modules.get("torch"):
        drawn.append(int(torch.randint(3, ())))
    return drawn


def test_a_cold_call_equals_a_warm_one():
    holders, met = installed_holders(), set()
    numbers = st.tuples(st.integers(1, 9), st.integers(1, 9))
    plans = st.recursive(
        st.tuples(st.sampled_from(sorted(holders)), numbers),
        lambda inner: st.tuples(st.sampled_from(sorted(NESTINGS)), st.lists(inner, min_size=1)),
        max_leaves=8,
    )
    rivals = st.lists(st.sampled_from(["right", "raises", "wrong write", "wrong result"]))

    @settings(max_examples=120)
    @given(plans, rivals, st.booleans(), st.booleans(), st.integers(0, 99))
    def check(plan, behaviours, writes, draws, number):
        def candidate(behaviour):
            def run(value, generator):
                amount = 1 + (sum(draw(generator)) if draws else 0)
                for holder, leaf in leaves(holders, plan, value):
                    if writes or behaviour in ("raises", "wrong write"):
                        holder.add(leaf, amount + (behaviour == "wrong write"))
                if behaviour == "raises":
                    raise RuntimeError(draw(generator))
                return value, amount + (behaviour == "wrong result")

            return run

        def observed(call):
            seed(number)
            value, generator = build(holders, plan), np.random.default_rng(number)
            returned, amount = call(value, generator)
            state = [holder.read(leaf) for holder, leaf in leaves(holders, plan, value)]
            return returned is value, amount, state, [draw(generator) for _ in range(8)]

        lab = Lab(store="memory", preset="fast")
        others = {f"{n} {b}": (1 + n, candidate(b)) for n, b in enumerate(behaviours[:4])}
        tunables = lab.set_of(reference=(9, candidate("right")), **others)
        cold, warm = (observed(lambda *inputs: lab.execute(tunables, *inputs)) for _ in range(2))
        assert cold == warm == observed(candidate("right"))
        assert lab.calls[-1] == next((name for name in others if "right" in name), "reference")
        assert lab.tuner.stats.tunings == 1
        met.update(id(holder) for holder, _ in leaves(holders, plan, build(holders, plan)))

    check()
    assert [name for name, holder in holders.items() if id(holder) not in met] == []
