"""What the specialized kernels take. The heuristics read these, without importing Numba."""

MAX_GROUP = 8  # depthwise: the channels of a group
MAX_MULTIPLIER = 16  # depthwise: the output channels for each input channel
MAX_STREAMED_ROWS = 8
MAX_NARROW_CHANNELS = 4  # few_channels
MAX_NARROW_TERMS = 256  # few_channels: the taps, times those channels
MAX_DOT_PRODUCTS = 7  # dot_products: the output channels of a group
