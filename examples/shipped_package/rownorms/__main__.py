"""A stand-in for a production job: it calls the library, and says what each call followed."""

import numpy as np

from rownorms import TUNER, norms_tunables, row_norms

for shape in (20_000, 4), (64, 4096):
    x = np.random.default_rng(0).random(shape, np.float32)
    np.testing.assert_allclose(row_norms(x), np.linalg.norm(x, axis=1), rtol=1e-4)
    decision = TUNER.lookup("cpu", TUNER.init_for_device("cpu", norms_tunables), (x,))
    print(shape, f"{decision.winner} ({decision.source})" if decision else "untuned")
print("tunings:", TUNER.stats.tunings)
