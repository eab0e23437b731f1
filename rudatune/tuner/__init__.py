"""`LocalTuner`: its hit path, and what each mode does with a miss."""

from rudatune.tuner.local_tuner import LocalTuner, Stats

__all__ = ["LocalTuner", "Stats"]
