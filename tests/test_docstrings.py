"""A public docstring is enough in an editor, and its example runs."""

import doctest
import importlib.util
import inspect

import pytest

MODULES = ["rudatune", "rudatune.ops", "rudatune.testing"]
MODULES += ["rudatune.torch"] if importlib.util.find_spec("torch") else []


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isfunction(value):
                yield pytest.param(value, id=name)
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith("_") and inspect.isfunction(getattr(value, member)):
                    yield pytest.param(getattr(value, member), id=f"{name}.{member}")


@pytest.mark.parametrize("value", [*public_objects()])
def test_a_public_docstring_gives_the_arguments_and_the_result(value):
    text = value.__doc__
    assert text
    if inspect.isfunction(value):
        signature = inspect.signature(value)
        assert [n for n in signature.parameters if n != "self" and f"{n}:" not in text] == []
        assert signature.return_annotation == "None" or "Returns:" in text or "Yields:" in text


@pytest.mark.usefixtures("warm_kernels")
@pytest.mark.parametrize(
    "value",
    [each for each in public_objects() if ">>>" in (each.values[0].__doc__ or "")],
)
def test_a_docstrings_example_runs(value):
    (test,) = doctest.DocTestFinder(recurse=False).find(value)
    result = doctest.DocTestRunner().run(test)
    assert (result.failed, result.attempted > 0) == (0, True)
