"""A Gaussian process that predicts the scores of the untried configurations of a search.

Every product here is an `einsum`, never BLAS: its threads would spin on into the next timed run.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

NOISE = 0.005  # the share of the scores' variance that no configuration explains
FIT_STEPS = 6
FIT_STEP_SIZE = 0.5
WEIGHT_SPREAD = 1.0  # how far the logarithm of a weight is expected to stray from its prior
MAX_FITTED = 128


class Surrogate:
    """A Gaussian process over the columns of `features`. Its kernel is `exp(-weights @ gaps)`.

    Taking a point or adding some updates the model in place, with no solve.
    """

    def __init__(self, features: Floats, weights: Floats, capacity: int) -> None:
        self.features, self._weights = features, weights
        self.taken: list[int] = []
        self.variance = np.ones(features.shape[1], np.float32)
        self._whitener = np.zeros((capacity, capacity), np.float32)  # inverse Cholesky factor
        self._basis = np.empty((capacity, features.shape[1]), np.float32)

    def take(self, point: int) -> None:
        """Note that `point` is tried. Its score may come later."""
        n = len(self.taken)
        known = self._basis[:n, point].copy()
        pivot = math.sqrt(max(float(self.variance[point]), 0) + NOISE)
        explained = np.einsum("t,tp->p", known, self._basis[:n, : len(self.variance)])
        gaps = _gaps(self.features[:, point, None], self.features)
        row = (np.exp(-np.einsum("f,fp->p", self._weights, gaps)) - explained) / pivot
        self._basis[n, : len(row)] = row
        self._whitener[n, :n] = -np.einsum("t,tu->u", known, self._whitener[:n, :n]) / pivot
        self._whitener[n, n] = 1 / pivot
        self.variance -= row * row
        self.taken.append(point)

    def add_points(self, features: Floats) -> None:
        n, start = len(self.taken), len(self.variance)
        end = start + features.shape[1]
        if end > self._basis.shape[1]:
            self._basis = np.pad(self._basis, ((0, 0), (0, end)))
        gaps = _gaps(self.features[:, self.taken, None], features[:, None, :])
        covariance = np.exp(-np.einsum("f,ftp->tp", self._weights, gaps))
        basis = np.einsum("tu,up->tp", self._whitener[:n, :n], covariance)
        self._basis[:n, start:end] = basis
        self.variance = np.append(self.variance, 1 - (basis * basis).sum(axis=0))
        self.features = np.append(self.features, features, axis=1)

    def mean(self, scores: Floats) -> Floats:
        """The expected score of each point, given those of the points taken first."""
        n = len(scores)
        whitened = np.einsum("tu,u->t", self._whitener[:n, :n], scores)
        return np.asarray(np.einsum("t,tp->p", whitened, self._basis[:n, : len(self.variance)]))


def fit_weights(features: Floats, scores: Floats, weights: Floats, prior: Floats) -> Floats:
    """A few gradient steps from `weights` towards the maximum likelihood of `scores`.

    This is how the search learns which axes matter.
    """
    features, scores = features[:, :MAX_FITTED], scores[:MAX_FITTED]
    gaps = _gaps(features[:, :, None], features[:, None, :])
    for step in range(FIT_STEPS):
        covariance = np.exp(-np.einsum("f,ftu->tu", weights, gaps))
        precision = _precision(covariance)
        alpha = np.einsum("tu,u->t", precision, scores)
        sensitivity = (precision - alpha[:, None] * alpha) * covariance
        gradient = 0.5 * weights * np.einsum("ftu,tu->f", gaps, sensitivity)
        gradient -= np.log(weights / prior) / WEIGHT_SPREAD**2
        weights = weights * np.exp(FIT_STEP_SIZE * np.tanh(gradient) / math.sqrt(1 + step))
    return weights


def _precision(covariance: Floats) -> Floats:
    """The inverse of the covariance, noise included, from its inverse Cholesky factor."""
    whitener = np.zeros_like(covariance)
    for n, row in enumerate(covariance):
        known = np.einsum("tu,u->t", whitener[:n, :n], row[:n])
        pivot = math.sqrt(max(1 - float((known * known).sum()), 0) + NOISE)
        whitener[n, :n] = np.einsum("t,tu->u", known, whitener[:n, :n]) / -pivot
        whitener[n, n] = 1 / pivot
    return np.asarray(np.einsum("tu,tv->uv", whitener, whitener))


def _gaps(first: Floats, second: Floats) -> Floats:
    gaps = first - second
    np.abs(gaps, out=gaps)
    return np.asarray(gaps.clip(0, 1, out=gaps))
