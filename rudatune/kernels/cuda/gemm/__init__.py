"""One pipelined GEMM: an index map, a loader and a multiplier, in one of two main loops."""
