"""The CUDA kernels, and the plans that turn a task into their launches."""
