"""A set whose key is a size, and whose candidates' times depend on it."""

from rudatune import TunableSet
from tests.scripted import MS, Lab, Unwatched

SIZES = [2**power for power in range(4, 15)]
CROSSING = 700  # `small` wins below this size, and `large` above it


def key_of(size, *kinds):
    return size, *kinds


def same(size, *kinds):
    return size


class SizedLab(Lab):
    """The input is the size. Each time is a function of it, in milliseconds."""

    def sized(self, name, ms, fn=same, **options):
        notes = Unwatched(sizes=[], lab=self)
        timed = self.candidate(name, lambda: ms(notes.sizes.pop()), fn, **options)

        def run(size, *kinds):
            notes.sizes.append(size)
            notes.lab.latest_seconds = ms(size) * MS
            return timed.fn(size, *kinds)

        return type(timed)(name, run, **options)

    def crossing(self, *more, base=None):
        tunables = base or TunableSet(key_of)
        for tunable in (
            self.sized("reference", lambda size: 4),
            self.sized("small", lambda size: 2 if size < CROSSING else 5),
            self.sized("large", lambda size: 5 if size < CROSSING else 2),
            *more,
        ):
            tunables = tunables.with_(tunable)
        return tunables

    def tune_all(self, tunables, sizes=SIZES, *kinds):
        return [self.tune(tunables, size, *kinds) for size in sizes]
