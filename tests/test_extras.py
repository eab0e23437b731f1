"""PyTorch and Triton are extras: nothing else imports them, and without them the error says so."""

PROGRAM = """
import importlib, sys

class NotInstalled:
    def find_spec(self, name, path=None, target=None):
        if name in ("torch", "triton"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, NotInstalled())
import numpy as np, rudatune, rudatune.cli, rudatune.ops, rudatune.testing

double = rudatune.tuned(lambda x: 2 * x)
double.candidate(lambda x: x + x, name="sum")
print(double(np.arange(3)))
for extra in ("torch", "triton"):
    try:
        importlib.import_module(f"rudatune.{extra}")
    except ImportError as error:
        print(error)
"""


def test_all_else_works_without_them_and_importing_either_names_its_extra(scripts):
    assert scripts.run(PROGRAM).splitlines() == [
        "[0 2 4]",
        "rudatune.torch needs PyTorch: pip install 'rudatune[torch]'",
        "rudatune.triton needs Triton: pip install 'rudatune[triton]'",
    ]
