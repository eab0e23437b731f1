"""The kernels after an edit or an upgrade, and in a process that has no JIT."""

import shutil

import pytest

from tests.conftest import ROOT

CPU = """
    import numpy as np
    from rudatune.ops import matmul

    ones = np.ones((32, 32), np.float32)
    print(matmul(ones, ones, algorithm="gemm")[0, 0])
"""
CUDA = """
    import sys
    from pathlib import Path
    from rudatune.kernels.cuda.compiler import cached_cubin
    from rudatune.kernels.cuda.elements import Element
    from rudatune.kernels.cuda.repack import Pack

    print(cached_cubin(Pack(Element("float16", 80)), Path(sys.argv[1])).entry)
"""


@pytest.fixture
def edit(tmp_path):
    """Scripts import the copy of the package beside them. `edit` changes one of its kernels."""
    shutil.copytree(ROOT / "rudatune", tmp_path / "rudatune")

    def replace(name, old, new):
        path = tmp_path / "rudatune" / "kernels" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    return replace


@pytest.mark.slow
def test_an_edited_cpu_kernel_is_compiled_again(edit, scripts):
    assert scripts.run(CPU) == "32.0"
    sums_start_at = "code.variable(code.constant({}))"
    edit("cpu/gemm/register_tile.py", sums_start_at.format(0), sums_start_at.format(1))
    assert scripts.run(CPU) == "33.0"


@pytest.mark.slow
def test_an_edited_cuda_kernel_is_compiled_again(edit, scripts, cache_dir):
    pytest.importorskip("numba_cuda")
    assert scripts.run(CUDA, cache_dir) == "rudatune_pack"
    edit("cuda/repack.py", '"pack"', '"edited"')
    assert scripts.run(CUDA, cache_dir) == "rudatune_edited"


def test_without_the_jit_the_compiled_kernels_refuse_and_do_not_fail(scripts):
    source = """
        import numpy as np
        from rudatune import Unsupported
        from rudatune.ops import matmul

        ones = np.ones((32, 32), np.float32)
        try:
            matmul(ones, ones, algorithm="gemm")
        except (Unsupported, ValueError) as error:
            print("NUMBA_DISABLE_JIT" in str(error), matmul(ones, ones)[0, 0])
    """
    assert scripts.run(source, env={"NUMBA_DISABLE_JIT": "1"}) == "True 32.0"
