import pytest

from rudatune.kernels.cuda import compiler
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.repack import Pack

VARIANT, CUBIN = Pack(Element("float16", 80)), compiler.Cubin("entry", b"machine\ncode")


@pytest.fixture
def compiles(monkeypatch):
    variants = []
    monkeypatch.setattr(
        compiler, "compile_cubin", lambda variant: variants.append(variant) or CUBIN
    )
    return variants


def in_a_new_process(variant, folder):
    return compiler.cached_cubin.__wrapped__(variant, folder)


def test_each_variant_is_compiled_once(compiles, tmp_path):
    other = Pack(Element("float16", 90))
    assert [in_a_new_process(v, tmp_path) for v in (VARIANT, other, VARIANT, other)] == [CUBIN] * 4
    assert compiles == [VARIANT, other]


def test_a_new_toolchain_compiles_again(compiles, tmp_path, monkeypatch):
    in_a_new_process(VARIANT, tmp_path)
    monkeypatch.setattr(compiler, "_toolchain", lambda: "newer")
    in_a_new_process(VARIANT, tmp_path)
    assert len(compiles) == 2


@pytest.mark.parametrize("kept", [0, -1])
def test_a_damaged_cubin_is_never_loaded_and_is_mended(compiles, tmp_path, kept):
    in_a_new_process(VARIANT, tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:kept])
    assert [in_a_new_process(VARIANT, tmp_path) for _ in range(2)] == [CUBIN] * 2
    assert len(compiles) == 2


def test_a_folder_that_cannot_be_written_costs_one_compile_per_process(compiles, tmp_path):
    (tmp_path / "file").touch()
    assert [compiler.cached_cubin(VARIANT, tmp_path / "file" / "in") for _ in range(2)] == [
        CUBIN
    ] * 2
    assert len(compiles) == 1
