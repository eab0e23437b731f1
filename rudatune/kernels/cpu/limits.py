"""What the specialized kernels take. The heuristics read these, without importing Numba."""

MAX_GROUP = 8  # depthwise: the channels of a group
MAX_MULTIPLIER = 16  # depthwise: the output channels for each input channel
MAX_STREAMED_ROWS = 8
