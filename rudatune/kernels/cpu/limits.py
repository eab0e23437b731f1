"""What the specialized kernels take. The heuristics read these, without importing Numba."""

MAX_GROUP = 8  # depthwise: the channels of a group
MAX_MULTIPLIER = 16  # depthwise: the output channels for each input channel
MAX_STREAMED_ROWS = 8
MAX_NARROW_CHANNELS = 4  # few_channels
MAX_NARROW_TERMS = 256  # few_channels: the taps, times those channels
MAX_DOT_PRODUCTS = 7  # dot_products: the output channels of a group

# winograd: a fill value shows as a gap in the pixels' magnitudes, however much of the image it
# covers. Real data may span many powers of two, but hardly ever skips this many in a row.
FILL_GAP = 7
LARGEST_EXPONENT = 32  # winograd: from this power of two on, a value is refused even among zeros
