"""The length of each row of a matrix. Its users never wait for a tuning."""

from importlib.resources import files

import numpy as np

from rudatune import LocalTuner, Tunable, TunableSet, anchor, get_device

# `frozen` follows stored or shipped results, and runs untuned where there are none.
TUNER = LocalTuner("rownorms", version="1", shipped=files(__name__) / "tuned.json", mode="frozen")


def by_linalg(x):
    return np.linalg.norm(x, axis=1)


def by_einsum(x):
    return np.sqrt(np.einsum("ij,ij->i", x, x))


def by_vecdot(x):
    return np.sqrt(np.vecdot(x, x))


def norms_key(x):
    return anchor(x.shape[0]), anchor(x.shape[1]), x.dtype


def norms_tunables(device):
    return (
        TunableSet(norms_key, read_only=(0,))
        .with_(Tunable("linalg", by_linalg))
        .with_(Tunable("einsum", by_einsum))
        .with_(Tunable("vecdot", by_vecdot))
    )


def row_norms(x):
    device = get_device(x)
    return TUNER.execute(device, TUNER.init_for_device(device, norms_tunables), (x,))
