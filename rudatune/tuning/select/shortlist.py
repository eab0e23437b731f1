"""Using a set's other keys: to guess a winner with no trial, or to make a tuning smaller."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import NamedTuple

from rudatune.results.history import History
from rudatune.results.prediction.model import Forecast
from rudatune.results.prediction.predictor import Predictor, Predictors
from rudatune.results.request import Request
from rudatune.store.record import Record
from rudatune.tuning.select.catalog import guesses, untuned_choices
from rudatune.tuning.select.selection import Selection

MAX_PREDICTED_CHOICES = 32
SEARCH_STARTS = 6


class Prediction(NamedTuple):
    """The candidates that answer for a key with no result, each if those before it refuse."""

    names: tuple[str, ...]
    predicted: Collection[str]  # those that come from other keys, and not from the untuned choice
    forecast: Forecast | None


def guess(
    request: Request, predictor: Predictor, record: Record | None, *, from_far: bool = False
) -> Prediction:
    """The predicted candidates, then the reference, then the untuned choices.

    `record` is the key's own, if it has one that lists only failures. `from_far` allows a
    prediction although no tuned key is near.
    """
    spec, banned = request.spec, predictor.banned
    reference = spec.reference.name
    untuned = [n for n in untuned_choices(request, record) if n == reference or n not in banned]
    forecast = predictor.forecast(request) if predictor.is_ready else None
    if forecast is None or not (from_far or forecast.is_near):
        return Prediction(tuple(untuned), (), forecast)
    ranked = (name for name in forecast.ranking() if name not in banned)
    if spec.heuristic is not None:  # what it leaves out may not even be valid for this key
        allowed = {reference, *(tunable.name for tunable in guesses(spec, request.key))}
        ranked = (name for name in ranked if name in allowed)
    predicted = list(itertools.islice(ranked, MAX_PREDICTED_CHOICES))
    names = dict.fromkeys([*predicted, reference, *untuned] if predicted else untuned)
    return Prediction(tuple(names), predicted, forecast)


def without_compiles(
    request: Request, guessed: Prediction, predictor: Predictor, compiled: Collection[str]
) -> Prediction:
    """Put first the best guess that can run at once, unless all those are predicted hopeless.

    The `compiled` ones are known to be ready for this key.
    """

    def needs_compile(name: str) -> bool:
        tunable = request.spec.find(name)
        return name not in compiled and tunable is not None and predictor.needs_compile(tunable)

    if not needs_compile(guessed.names[0]):
        return guessed
    spec, forecast = request.spec, guessed.forecast
    hopeless = forecast.hopeless if forecast and forecast.is_near else ()
    ready = [
        name
        for name in guessed.names
        # With no heuristic, nothing speaks for a candidate that has passed on no key.
        if (spec.heuristic or name in guessed.predicted or name == spec.reference.name)
        and name not in hopeless
        and not needs_compile(name)
    ]
    return guessed._replace(names=tuple(dict.fromkeys([*ready, *guessed.names])))


def narrow_by_other_keys(
    request: Request, predictors: Predictors, selection: Selection, history: History
) -> None:
    """The store is read only if a shortlist or a search can use it."""
    if request.settings.shortlist is not None or selection.is_searched:
        narrow(selection, request, predictors.get(request))


def narrow(
    selection: Selection, request: Request, predictor: Predictor, *, guessed: str | None = None
) -> None:
    """Cut the selection down to the setting `shortlist`, or start its search from other winners.

    For `adaptive`, the candidate that it has `guessed` comes first, and the hopeless are left out.
    """
    first = [] if guessed in (None, request.spec.reference.name) else [str(guessed)]
    selection.put_first(first)
    if not predictor.is_ready or (forecast := predictor.forecast(request)) is None:
        return
    unwanted = {*predictor.banned, *first, *(() if guessed is None else forecast.hopeless)}
    covering = forecast.covering_order(request.spec.reference.name)
    order = itertools.chain(first, (name for name in covering if name not in unwanted))
    size = request.settings.shortlist
    if size is not None and not forecast.is_novel:
        selection.keep_only(order, size)
        return
    if guessed is not None:
        selection.omit(forecast.hopeless - {guessed})
    if guessed is not None or selection.is_searched:
        selection.put_first(itertools.islice(order, SEARCH_STARTS))
