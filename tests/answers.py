"""Problems, their float64 answers from the definitions, and the bound that results are held to."""

import itertools

import ml_dtypes
import numpy as np

from rudatune.kernels.tasks import ConvProblem

DTYPES = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
    "tf32": np.float32,
    "float64": np.float64,
}
# Of the largest value. A 16-bit result is rounded once, and each tf32 operand.
BOUNDS = {"float16": 6e-4, "bfloat16": 4e-3, "float32": 2e-6, "tf32": 1e-3, "float64": 1e-14}


def problem(size, channels, kernel, stride=1, padding=0, dilation=1, groups=1, batch=2):
    def per_axis(value):
        return value if isinstance(value, tuple) else (value,) * len(size)

    return ConvProblem(
        batch=batch,
        in_channels=channels[0],
        out_channels=channels[1],
        in_spatial=size,
        kernel=per_axis(kernel),
        stride=per_axis(stride),
        padding=tuple(p if isinstance(p, tuple) else (p, p) for p in per_axis(padding)),
        dilation=per_axis(dilation),
        groups=groups,
    )


SCENARIOS = {
    "ragged tiles": problem((7, 6), (72, 72), 3, padding=1),
    "stride 2 on 7": problem((7, 7), (8, 8), 3, stride=2),
    "stride 2 on 8": problem((8, 8), (8, 8), 3, stride=2),
    "stride over kernel": problem((7, 8), (8, 8), (1, 2), stride=3),
    "mixed strides": problem((9, 11), (8, 16), 3, (2, 3), ((1, 0), (2, 3)), dilation=(3, 2)),
    "common factor": problem((9, 10), (8, 8), (3, 2), (2, 3), (2, 1), dilation=(2, 3)),
    "dilated, uneven": problem((6, 7), (16, 8), (2, 3), 1, ((0, 2), (3, 1)), dilation=(3, 2)),
    "kernel over input": problem((2, 3), (8, 8), 4, padding=((1, 3), (2, 2))),
    "padding over kernel": problem((3, 3), (8, 8), 1, padding=2),
    "stem": problem((9, 9), (3, 10), 5, stride=2, padding=2),
    "one axis": problem((37,), (8, 24), 4, padding=((2, 1),), dilation=2),
    "one axis, strided": problem((37,), (8, 8), 5, stride=3, padding=2),
    "two groups": problem((6, 5), (12, 20), 3, stride=2, padding=1, groups=2),
    "two wide groups": problem((3, 4), (128, 128), (1, 2), groups=2),
    "depthwise": problem((6, 7), (3, 3), 3, stride=2, padding=1, groups=3),
    "multiplier": problem((6, 7), (2, 6), 3, stride=2, padding=1, groups=2),
}
VOLUMES = {
    "plain": problem((4, 5, 6), (8, 16), (2, 3, 2), 1, ((1, 0), (1, 1), (0, 2)), (2, 1, 3)),
    "strided": problem(
        (5, 4, 7), (8, 8), (3, 2, 2), (2, 1, 3), ((1, 1), (0, 1), (2, 0)), (1, 2, 1)
    ),
}


def operand_shapes(conv_pass, conv):
    """Of a, b and the result."""
    x, weights, y = conv.input_shape, conv.weight_shape, conv.output_shape
    return {"forward": (x, weights, y), "dgrad": (y, weights, x), "wgrad": (x, y, weights)}[
        conv_pass
    ]


def random(shape, precision, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(DTYPES[precision])


def conv_operands(conv_pass, conv, precision):
    a_shape, b_shape, _ = operand_shapes(conv_pass, conv)
    bias = random((conv.out_channels,), precision) if conv_pass == "forward" else None
    return random(a_shape, precision), random(b_shape, precision, seed=1), bias


def convolve(conv_pass, conv, a, b, bias=None):
    a, b = a.astype(np.float64), b.astype(np.float64)
    result = np.zeros(operand_shapes(conv_pass, conv)[2])
    x, weights, y = {"forward": (a, b, result), "dgrad": (result, b, a), "wgrad": (a, result, b)}[
        conv_pass
    ]
    padded = np.pad(x, ((0, 0), *conv.padding, (0, 0)))
    per_in, per_out = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    for group, *tap in itertools.product(range(conv.groups), *map(range, conv.kernel)):
        ins, outs = (slice(group * n, (group + 1) * n) for n in (per_in, per_out))
        axes = zip(tap, conv.dilation, conv.stride, conv.out_spatial, strict=True)
        pixels = (slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)
        seen, matrix, own_y = padded[:, *pixels, ins], weights[outs, *tap], y[..., outs]
        if conv_pass == "forward":
            own_y += seen @ matrix.T
        elif conv_pass == "dgrad":
            seen += own_y @ matrix
        else:
            matrix += own_y.reshape(-1, per_out).T @ seen.reshape(-1, per_in)
    if conv_pass == "dgrad":
        inside = zip(conv.padding, conv.in_spatial, strict=True)
        return padded[:, *(slice(before, before + n) for (before, _), n in inside)]
    return result if bias is None else result + bias.astype(np.float64)


# Bias, residual and activation. A residual "in place" is `out` itself.
EPILOGUES = list(
    itertools.product([False, True], [None, "apart", "in place"], [None, "relu", "relu6", "silu"])
)
# Each addend, and each activation, once with and once without the others.
FEW_EPILOGUES = [
    (True, "apart", "relu6"),
    (True, "in place", "silu"),
    (False, None, "relu"),
    (False, "apart", None),
]


def finished(sums, bias=None, residual=None, activation=None):
    for addend in bias, residual:
        sums = sums if addend is None else sums + addend.astype(np.float64)
    if activation == "silu":
        return sums * (1 + np.tanh(sums / 2)) / 2
    return np.clip(sums, 0, 6 if activation == "relu6" else None) if activation else sums


def assert_close(got, want, precision, what=""):
    assert got.shape == want.shape
    error = np.abs(got.astype(np.float64) - want).max()
    assert error <= BOUNDS[precision] * np.abs(want).max(), f"{what}: off by {error}"
