"""Triton's matmuls are proven on hardware, so they check the interpreter from outside."""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from rudatune.emulator.machine.tensor_map import TensorMap
from rudatune.emulator.reports import KernelFault

FOLDER = Path(__file__).parent / "triton_ptx"
LAUNCHES = json.loads((FOLDER / "launches.json").read_text())
DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}


def multiply(machine, name, m, n, k, edit=lambda text: text):
    """The kernel's product and NumPy's. Small integers make both exact."""
    launch, rng = LAUNCHES[name], np.random.default_rng(0)
    a, b = (rng.integers(-8, 9, shape).astype(np.float32) for shape in ((m, k), (k, n)))
    arguments = []
    for index, operand in enumerate((a, b)):
        stored = operand.T if launch["layout"][index] == "t" else operand
        address, stored = machine.upload(stored.astype(DTYPES[launch["dtype"]]))
        if not launch["tma"]:
            arguments.append(address)
            continue
        tensor = TensorMap(
            address=address,
            itemsize=stored.itemsize,
            shape=stored.shape[::-1],
            strides=stored.strides[::-1],
            box=tuple(launch["maps"][index]["box"][::-1]),
            steps=(1, 1),
            swizzle=16 << launch["maps"][index]["swizzle"],
        )
        arguments += [tensor.encode(), *stored.shape, stored.shape[1], 1]
    address, product = machine.upload(np.full((m, n), np.nan, np.float32))
    machine.launch(
        edit((FOLDER / f"{name}.ptx").read_text()),
        "matmul",
        [*arguments, address, m, n, k, 0, 0],
        arch=f"sm_{launch['sm']}",
        grid=(-(-m // launch["tile"][0]), -(-n // launch["tile"][1]), 1),
        threads=32 * launch["warps"],
        dynamic_shared=launch["shared"],
    )
    return product, a @ b


LARGER = [pytest.param(x, marks=pytest.mark.slow) for x in ((128, 128, 128), (144, 208, 272))]


@pytest.mark.parametrize("shape", [(80, 112, 48), *LARGER], ids=str)
@pytest.mark.parametrize("name", LAUNCHES)
def test_a_triton_matmul_matches_numpy_exactly(machine, name, shape):
    np.testing.assert_array_equal(*multiply(machine, name, *shape))


@pytest.mark.parametrize(
    ("name", "removed", "kind"),
    [
        ("sm80_fp16_64x64x32_nn", r"bar\.sync 0;", "race"),
        ("sm80_fp16_64x64x32_nn", r"cp\.async\.wait_group \d+;", "missing wait"),
        ("sm80_fp16_64x64x32_nn", r"cp\.async\.commit_group;", "missing wait"),
        ("sm90_fp16_64x64x64_nn", r"wgmma\.wait_group\.sync\.aligned \d+;", "missing wait"),
        ("sm90_fp16_64x64x64_nn", r"wgmma\.fence\.sync\.aligned;", "missing wait"),
        ("sm90_fp16_64x64x64_nn", r"fence\.proxy\.async.*", "missing fence"),
        ("sm90_tma_fp16_64x64x64_nt", r"mbarrier\.try_wait.*\n.*", "missing wait"),
        ("sm90_tma_fp16_64x64x64_nt", r".*mbarrier\.arrive\.expect_tx.*", "deadlock"),
        ("sm90_tma_fp16_64x64x64_nt", r".*mbarrier\.init.*", "illegal instruction"),
    ],
)
def test_a_triton_matmul_without_its_synchronisation_is_reported(machine, name, removed, kind):
    with pytest.raises(KernelFault) as caught:
        multiply(machine, name, 80, 112, 272, edit=lambda text: re.sub(removed, "", text))
    assert caught.value.fault.kind == kind
