from tests.cuda.kernels.conftest import compile_cheaply  # noqa: F401
