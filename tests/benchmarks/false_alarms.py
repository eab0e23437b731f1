"""How often the comparison calls a right implementation wrong.

python -m tests.benchmarks.false_alarms [--inputs 200]

Each pair is checked on seeded normal inputs of random sizes, in each float dtype that both take.
"""

import argparse
import collections
import logging

import numpy as np
import scipy.fft
import scipy.linalg
import scipy.signal
import scipy.special
import torch
from torch.nn import functional

from rudatune import LocalTuner, Tunable, TunableSet
from rudatune.testing import FakeDevice


def vector(draw, n):
    return (draw(16 * n),)


def centred(draw, n):
    x = draw(16 * n)
    return (x - x.mean(),)


def matrix(draw, n):
    return (draw(n, n + 3),)


def two_vectors(draw, n):
    return draw(16 * n), draw(16 * n)


def two_matrices(draw, n):
    return draw(n, 2 * n), draw(2 * n, n)


def signal_and_filter(draw, n):
    return draw(16 * n), draw(n)


def system(draw, n):
    return draw(n, n), draw(n)


def positive_system(draw, n):
    a = draw(n, 2 * n)
    return a @ a.T, draw(n)


def three_heads(draw, n):
    return draw(2, n, 16), draw(2, n, 16), draw(2, n, 16)


def images(draw, n):
    return draw(1, 8, n // 4 + 3, n // 4 + 3), draw(4, 8, 3, 3)


def by_qr(a, b):
    q, r = scipy.linalg.qr(a)
    return scipy.linalg.solve_triangular(r, q.T @ b)


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def unfolded(x, w):
    return (w.flatten(1) @ functional.unfold(x, 3)).view(1, 4, x.shape[2] - 2, -1)


WIDE, HALF = ("float32", "float64"), ("float16", "float32", "float64")
NUMPY = {
    "sum by blocks": (np.sum, lambda x: x.reshape(-1, 16).sum(0).sum(), vector, HALF),
    "centred sum, serial": (np.sum, lambda x: np.cumsum(x)[-1], centred, WIDE),
    "column sums": (lambda x: x.sum(0), lambda x: np.ones(len(x), x.dtype) @ x, matrix, HALF),
    "variance": (lambda x: x.var(1), lambda x: (x * x).mean(1) - x.mean(1) ** 2, matrix, HALF),
    "dot": (np.dot, lambda a, b: (a * b).sum(), two_vectors, HALF),
    "product": (np.matmul, lambda a, b: np.einsum("ik,kj->ij", a, b), two_matrices, WIDE),
    "row norms": (
        lambda x: np.linalg.norm(x, axis=1),
        lambda x: np.sqrt(np.einsum("ij,ij->i", x, x)),
        matrix,
        HALF,
    ),
    "FFT": (np.fft.rfft, lambda x: scipy.fft.fft(x)[: len(x) // 2 + 1], vector, WIDE),
    "convolution by FFT": (np.convolve, scipy.signal.fftconvolve, signal_and_filter, WIDE),
    "overlap-add": (scipy.signal.oaconvolve, np.convolve, signal_and_filter, WIDE),
    "solve by QR": (np.linalg.solve, by_qr, system, WIDE),
    "solve by Cholesky": (
        np.linalg.solve,
        lambda a, b: scipy.linalg.cho_solve(scipy.linalg.cho_factor(a), b),
        positive_system,
        WIDE,
    ),
    "softmax": (lambda x: scipy.special.softmax(x, -1), softmax, matrix, HALF),
    "logsumexp": (scipy.special.logsumexp, np.logaddexp.reduce, vector, WIDE),
}
TORCH = {
    "torch sum": (lambda x: x.sum(1), lambda x: x @ x.new_ones(x.shape[1]), matrix),
    "torch product": (torch.matmul, lambda a, b: (a[:, :, None] * b).sum(1), two_matrices),
    "torch softmax": (lambda x: x.softmax(-1), lambda x: x.log_softmax(-1).exp(), matrix),
    "layer norm": (lambda x: functional.layer_norm(x, x.shape[-1:]), layer_norm, matrix),
    "RMS norm": (
        lambda x: functional.rms_norm(x, x.shape[-1:], eps=1e-6),
        lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(),
        matrix,
    ),
    "attention": (
        functional.scaled_dot_product_attention,
        lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v,
        three_heads,
    ),
    "GELU": (functional.gelu, lambda x: x * 0.5 * (1 + torch.erf(x * 0.5**0.5)), matrix),
    "convolution": (functional.conv2d, unfolded, images),
}


def pairs():
    for name, (reference, candidate, make, dtypes) in NUMPY.items():
        for dtype in dtypes:
            yield name, dtype, reference, candidate, make, lambda x, dtype=dtype: x.astype(dtype)
    for name, (reference, candidate, make) in TORCH.items():
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            convert = lambda x, dtype=dtype: torch.from_numpy(np.array(x)).to(dtype)  # noqa: E731
            yield name, dtype, reference, candidate, make, convert


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=200)
    count, total = parser.parse_args().inputs, collections.Counter()
    logging.getLogger("rudatune").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    for name, dtype, reference, candidate, make, convert in pairs():
        tunables = (
            TunableSet(lambda *_: 0).with_(Tunable("a", reference)).with_(Tunable("b", candidate))
        )
        tuner, found = LocalTuner("alarms", store="memory", budget=0), collections.Counter()
        for seed in range(count):
            random = np.random.default_rng(seed)
            made = make(lambda *shape, r=random: r.standard_normal(shape), random.integers(8, 100))
            decision = tuner.tune(FakeDevice(), tunables, tuple(map(convert, made)), force=True)
            found[decision.trials[1].status] += 1
        total += found
        if found["ok"] < count:
            print(f"{name}, {dtype}: {dict(found)}", flush=True)
    print(
        f"{len(NUMPY) + len(TORCH)} pairs, {total.total():,} checks: "
        f"{total['wrong']} called wrong, {total['unsupported']} too close to call, "
        f"{total['failed']} failed"
    )


if __name__ == "__main__":
    main()
