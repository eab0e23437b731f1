"""A new tuner's first look-up with 100,000 stored decisions, against one with 100.

Then the mode `predict` on the larger store: its first miss, which reads a sample, and later ones.

python -m tests.benchmarks.store_lookup
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import attrs

from rudatune import LocalTuner, Tunable, TunableSet, configure
from rudatune.store.files import FileStore
from rudatune.store.key_format import encode_key

LOOKUPS = 1000
TUNABLES = TunableSet(int).with_(Tunable("a", abs)).with_(Tunable("b", abs))


def fill(folder, count):
    """One real decision, stored again under each other key."""
    LocalTuner("lookup").tune("cpu", TUNABLES, (0,), cache_dir=folder)
    store = FileStore(folder)
    (record,) = store.records()
    for key in range(1, count):
        address = record.address._replace(key=encode_key(key))
        store.save(attrs.evolve(record, address=address, key_text=str(key)))


def look_up(folder, key):
    with configure(cache_dir=folder):
        start = time.perf_counter()
        decision = LocalTuner("lookup").lookup("cpu", TUNABLES, (key,))
        seconds = time.perf_counter() - start
    assert decision.source == "stored"
    return seconds


def predict(folder, key_count):
    tuner, seconds = LocalTuner("lookup", mode="predict", cache_dir=folder), []
    for key in range(key_count, key_count + LOOKUPS):
        start = time.perf_counter()
        tuner.execute("cpu", TUNABLES, (key,))
        seconds.append(time.perf_counter() - start)
    assert tuner.lookup("cpu", TUNABLES, (key,)).source == "predicted"
    return seconds[0], statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decisions", type=int, default=100_000)
    counts = [100, parser.parse_args().decisions]
    generator = random.Random(0)
    with tempfile.TemporaryDirectory() as root:
        folders = {Path(root, str(number)): count for number, count in enumerate(counts)}
        for folder, count in folders.items():
            fill(folder, count)
        rounds = [
            [look_up(folder, generator.randrange(count)) for folder, count in folders.items()]
            for _ in range(LOOKUPS)
        ]
        first, later = predict(Path(root, "1"), counts[1])
    few, many = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"a look-up takes {few * 1e6:.0f} us among {counts[0]:,} decisions "
        f"and {many * 1e6:.0f} us among {counts[1]:,}: {many / few:.2f} times as long"
    )
    print(f"the first predicted miss takes {first:.1f} s, and later ones {later * 1e6:.0f} us")


if __name__ == "__main__":
    main()
