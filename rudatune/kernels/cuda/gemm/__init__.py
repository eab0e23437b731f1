"""One pipelined GEMM, composed of an index map, a loader and a multiplier."""
