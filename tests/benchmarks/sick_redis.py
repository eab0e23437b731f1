"""Eight processes tune 50 keys while the server is paused, filled, restarted and made a replica.

    python tests/benchmarks/sick_redis.py [--seed N]

Each process has its own cache folder, as on a machine of its own, and its own idea of which
candidate is fastest. Each also pins a key in every phase. Afterwards a new machine, and a new
process on each old one, must find the same winner for every key, and every pin. It needs
redis-server, and exits with 1 if anything is lost.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rudatune import LocalTuner, Tunable, TunableSet
from rudatune.testing import FakeDevice

PROCESSES, KEYS = 8, 50
AILMENTS = ("paused", "full", "away", "replica")
DEVICE, SPEEDS = FakeDevice(), {}


def candidate(name):
    def run(key):
        time.sleep(0.02)
        DEVICE.spend(SPEEDS.setdefault((name, key), random.uniform(1e-3, 9e-3)))

    return Tunable(name, run)


SET = TunableSet(int).with_(candidate("a")).with_(candidate("b")).with_(candidate("c"))


def rank(url, folder):
    """For each line of its input: tune these keys, pin that one, and print what was decided."""
    tuner = LocalTuner("sick", store=url, cache_dir=folder)
    tuner.lookup(DEVICE, SET, (0,))
    print("ready", flush=True)
    for line in sys.stdin:
        keys, pin = json.loads(line)
        winners = []
        for key in keys:
            winners.append((key, tuner.tune(DEVICE, SET, (key,)).winner))
            if key == pin:
                tuner.pin(DEVICE, SET, (pin,), "abc"[pin % 3])
        print(json.dumps([winners, tuner.stats.tunings]), flush=True)


def look(url, folder):
    tuner = LocalTuner("sick", store=url, cache_dir=folder)
    found = (tuner.lookup(DEVICE, SET, (key,)) for key in range(KEYS))
    return [each and (each.winner, each.source) for each in found]


def run_phases(server, folder, generator):
    """Each ailment begins amid the first tunings of a fifth of the keys. The last has none."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, __file__, "--rank", server.url]
    ranks = [subprocess.Popen([*command, f"{folder}/{n}"], **pipes) for n in range(PROCESSES)]
    decided, pins, tunings = {}, set(), {}
    try:
        assert all(process.stdout.readline() == "ready\n" for process in ranks)
        for phase, ailment in enumerate([*AILMENTS, None]):
            keys = range(phase * KEYS // 5, (phase + 1) * KEYS // 5)
            for number, process in enumerate(ranks):
                pin = keys[number] if number < 3 else None
                pins.add(pin)
                order = generator.sample(keys, len(keys))
                print(json.dumps([order, pin]), file=process.stdin, flush=True)
            time.sleep(generator.uniform(0, 0.15))
            with getattr(server, ailment)() if ailment else contextlib.nullcontext():
                time.sleep(generator.uniform(3, 5) if ailment else 0)
            for process in ranks:
                winners, tunings[process] = json.loads(process.stdout.readline())
                for key, winner in winners:
                    decided.setdefault(key, set()).add(winner)
        for process in ranks:
            process.stdin.close()
        assert [process.wait(120) for process in ranks] == [0] * PROCESSES
    finally:
        for process in ranks:
            process.kill()
    return decided, pins - {None}, sum(tunings.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rank", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        return rank(*args.rank)
    for name in [name for name in os.environ if name.startswith("RUDATUNE_")]:
        del os.environ[name]  # they would beat the tuners' own folders and store
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.store.redis_process import Server

    server = Server()
    try:
        with tempfile.TemporaryDirectory() as folder:
            decided, pins, tunings = run_phases(server, folder, random.Random(args.seed))
            new = look(server.url, f"{folder}/new")  # first, before any old machine can help it
            old = [look(server.url, f"{folder}/{n}") for n in range(PROCESSES)]
    finally:
        server.kill()
    lost = [k for k in range(KEYS) if k not in pins and not (new[k] and new[k][0] in decided[k])]
    unpinned = [key for key in pins if new[key] != ("abc"[key % 3], "pinned")]
    disputed = [key for key in range(KEYS) if any(view[key] != new[key] for view in old)]
    print(f"{KEYS} keys, {tunings} tunings, {len(pins)} pins")
    print(f"decisions lost: {lost}, pins lost: {unpinned}, keys disputed: {disputed}")
    return int(bool(lost or unpinned or disputed))


if __name__ == "__main__":
    sys.exit(main())
