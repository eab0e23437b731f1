"""How well a set's keys predict one another, so that its author knows whether to rely on it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import attrs

from rudatune.results.prediction.model import Model
from rudatune.store.record import Record

FEWEST_KEYS = 3
MOST_KEYS = 200  # that are left out in turn
CLOSE_SLOWDOWN = 1.1


@attrs.frozen(kw_only=True)
class Accuracy:
    """What comes of leaving out each key in turn, and predicting it from the others.

    The slowdowns are geometric means over the predicted keys, against each one's fastest candidate.
    """

    keys: int
    predicted: int  # the others are too far from the rest, and would run untuned
    close: int
    slowdown: float | None
    reference_slowdown: float | None

    def __str__(self) -> str:
        if self.slowdown is None:
            return f"None of {self.keys} keys is near enough to the others to be predicted."
        reference = (
            f" (the reference {self.reference_slowdown:.2f}x)" if self.reference_slowdown else ""
        )
        far = f" {self.keys - self.predicted} more would run untuned." * (
            self.keys > self.predicted
        )
        return (
            f"Predicted from the others, {self.close} of {self.predicted} keys are within 10% of "
            f"their best, and the mean is {self.slowdown:.2f}x{reference}.{far}"
        )


def accuracy_of(records: Sequence[Record]) -> Accuracy | None:
    """For the records of one set on one hardware. `None` if too few raced all their candidates.

    Only those are left out, since on the others a prediction would meet little but itself.
    """
    model, complete = Model(), []
    banned = {name for record in records for name in record.broken_names}
    for record in sorted(records, key=lambda record: record.address.key):
        seconds = {t.name: max(t.seconds, 1e-12) for t in record.trials if t.seconds is not None}
        refused = [trial.name for trial in record.trials if trial.status == "unsupported"]
        model.add(record.address.key, seconds, refused)
        if len(seconds) > 1 and record.finished and not record.shortlisted:
            complete.append((record, seconds))
    if len(complete) < FEWEST_KEYS:
        return None
    complete = complete[:: -(-len(complete) // MOST_KEYS)]
    slowdowns, references = [], []
    for record, seconds in complete:
        forecast = model.forecast(record.address.key)
        ranking = forecast.ranking() if forecast and forecast.is_near else []
        if choice := next((n for n in ranking if n in seconds and n not in banned), None):
            best = min(seconds.values())
            slowdowns.append(seconds[choice] / best)
            if record.reference in seconds:
                references.append(seconds[record.reference] / best)
    return Accuracy(
        keys=len(complete),
        predicted=len(slowdowns),
        close=sum(slowdown <= CLOSE_SLOWDOWN for slowdown in slowdowns),
        slowdown=statistics.geometric_mean(slowdowns) if slowdowns else None,
        reference_slowdown=statistics.geometric_mean(references) if references else None,
    )
