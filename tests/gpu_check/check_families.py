"""Every family at ResNet-50's size. A race that the emulator cannot see shows as changing bits."""

import numpy as np
import pytest

from rudatune import Unsupported
from rudatune.offline.arrays import to_host
from tests.gpu_check.cases import IS_REHEARSAL, OPERATIONS, Case, own_families, problems_of

pytestmark = pytest.mark.usefixtures("warm_kernels")

RUNS = 2 if IS_REHEARSAL else 10
FAMILIES = [(operation, name) for operation in OPERATIONS for name in own_families(operation)]


@pytest.mark.parametrize(("operation", "family"), FAMILIES)
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32", "float32"])
def test_a_family_matches_float64_and_repeats_bit_for_bit(
    operation, family, precision, record_property
):
    if precision == "tf32" and not family.endswith("mma"):
        pytest.skip("only tensor cores round to tf32")
    problems = list(problems_of(operation, large=True).items())
    errors, refusals = {}, {}
    for name, sizes in problems:
        if errors and precision != "float16":  # each further variant is seconds of compiling
            break
        case = Case(operation, sizes, precision)
        operands = case.upload()
        try:
            first = to_host(case.run(*operands, out=case.nans(), algorithm=family))
        except Unsupported as refusal:
            refusals[name] = refusal.reason
            continue
        errors[name] = case.check(first)
        # Back to back, so that each launch meets other caches and a busy device.
        outs = [case.nans() for _ in range(RUNS - 1)]
        for out in outs:
            case.run(*operands, out=out, algorithm=family)
        for out in outs:
            changed = np.count_nonzero(to_host(out).view(np.uint32) != first.view(np.uint32))
            assert not changed, f"{changed} values of {name} differ from the first run's"
    if not errors:
        pytest.skip("; ".join(dict.fromkeys(refusals.values())))
    record_property("errors", errors)
    record_property("refusals", refusals)
