"""Learning how likely a page is to be used again, from its features and its age."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvtier.runtime.core.index.history import HORIZON

HALF_LIFE = 4096
"""The number of requests after which an observation counts half."""

_EDGES = np.array([0, 2, *(round(2 ** (half / 2)) for half in range(4, 29))])  # of age bins, growing by √2
_WIDTHS = np.diff(_EDGES)
_MIDDLES = _EDGES[:-1] + _WIDTHS // 2
_BINS = np.arange(len(_WIDTHS))
BIN_OF_AGE: list[int] = _BINS.repeat(_WIDTHS).tolist()

_FIRST_RATE = 0.05  # reuses in a bin, until some are seen. As the bins widen, this alone would give LRU.
_EFFECT_PRIOR = 4  # reuses' worth of belief that a feature makes no difference
_SHAPE_PRIOR = 16  # likewise, that the difference is the same at every age
_GREATEST_EFFECT = 16  # so that pages that are long dead go before young ones, however unpromising
_DUMPED_GROUPS = 192
_NEIGHBOURS = 0.6 ** abs(_BINS[:, None] - _BINS)
_FROM = _BINS[:, None] <= _BINS  # row b selects the bins from b on

Array = NDArray[Any]


class Hazard:
    """A Poisson model of waits for reuse: rate = curve[kind, age] * product of effect[feature, value, age].

    A wait's features are small integers, each below its entry in `sizes`. The first is its kind.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.worth: list[list[list[float]]] = [[[1.0] * len(_BINS)] * sum(sizes)] * sizes[0]
        """Indexed by [kind][row][age bin]. The product over a wait's rows is its hits per request kept."""
        self._offsets = [0, *accumulate(sizes)]
        self._kinds = sizes[0]
        # Each value of each feature has a row. The rows of the kinds hold their curves.
        self._effects = np.ones((sum(sizes), len(_BINS)), np.float32)
        self._reuses = np.zeros(self._effects.shape)
        # Waits with equal features form a group.
        self._groups: dict[tuple[int, ...], tuple[int, tuple[int, ...]]] = {}
        self._rows = array("q")  # [group, feature]
        self._waited = np.zeros((0, len(_BINS)), np.float32)  # [group, bin], in widths of the bin
        # The waits that began within the horizon, oldest first.
        self._began, self._ended_at_age, self._group = array("q"), array("q"), array("q")
        self._weight = array("d")
        self._forgotten = 0
        self._reused = array("q")  # the waits that have ended in reuse since the last fit
        self._fitted_at = 0

    def begin(self, features: tuple[int, ...], pages: int, now: int) -> tuple[int, tuple[int, ...]]:
        """Record that some pages begin to wait. Returns the wait's number, and its rows in `worth`."""
        group = self._groups.get(features) or self._group_of(features)
        self._began.append(now)
        self._ended_at_age.append(HORIZON)
        self._group.append(group[0])
        self._weight.append(pages**0.5)  # they matter more than one page does, but are one observation
        return self._forgotten + len(self._began) - 1, group[1]

    def end(self, wait: int, age: int, reused: bool) -> None:
        at = wait - self._forgotten
        if at >= 0 and age < HORIZON:
            self._ended_at_age[at] = max(0, age)
            if reused:
                self._reused.append(at)

    def fit(self, now: int) -> None:
        """One round of proportional fitting, from where the last one ended."""
        rows = np.array(self._rows).reshape(len(self._groups), -1).T
        self._count(rows, now)
        effects = self._effects
        expected = self._waited.copy()
        for row in rows:
            expected *= effects.take(row, 0)
        for row, (low, high) in zip(rows, pairwise(self._offsets), strict=True):
            members = (np.arange(low, high)[:, None] == row).astype(np.float32)
            without = members @ expected / effects[low:high]
            fitted = (_effect if low else _curve)(self._reuses[low:high], without)
            expected *= (fitted / effects[low:high]).astype(np.float32).take(row - low, 0)
            effects[low:high] = fitted
        self.worth = _worth(effects[: self._kinds].astype(float), effects).tolist()

    def price(self, age: int) -> float:
        """Return the reuses per request of the better pages of this age, or 0 if that is not known."""
        if age >= HORIZON:
            return 0.0
        at, part = divmod(float(np.interp(age, _MIDDLES, _BINS)), 1)
        return self._price(int(at)) * (1 - part) + (self._price(int(at) + 1) * part if part else 0)

    def _price(self, at: int) -> float:
        """Return the mean reuse rate in one age bin, over the waits whose rate is above the average."""
        if not (waited := self._waited[:, at]).any():
            return 0.0
        rows = np.array(self._rows).reshape(len(self._groups), -1)[: len(waited)]
        rates = self._effects[:, at][rows].prod(1) / _WIDTHS[at]
        better = waited * (rates >= 0.999 * np.average(rates, weights=waited))
        return float(np.average(rates, weights=better))

    def keep(self, rows: Sequence[int], price: float, age: int, may_leave_early: bool) -> float:
        """Return the share of `age` for which such pages are best kept.

        That is the age at which `expected hits - price * requests waited` is greatest, or 0 if it is never
        positive. A store that takes no credit cannot evict early, so there the choice is between all of `age`
        and none.
        """
        bins = BIN_OF_AGE[age] + 1
        rates = self._effects[list(rows), :bins].prod(0).clip(1e-9, 20).astype(float)
        gains = (_hits(rates) * (1 - price * _WIDTHS[:bins] / rates)).cumsum()
        best = int(gains.argmax()) if may_leave_early else bins - 1
        return min(1.0, int(_EDGES[best + 1]) / max(1, age)) if gains[best] > 0 else 0.0

    def dump(self) -> bytes:
        """What it has learned: the effects, and the features and the waiting of the largest groups."""
        largest = (-self._waited.sum(1)).argsort(kind="stable")[:_DUMPED_GROUPS]
        groups = np.hstack([np.array(list(self._groups))[largest], self._waited[largest]])
        return self._effects.astype("<f4").tobytes() + groups.astype("<f4").tobytes()

    def load(self, data: bytes) -> bool:
        """Take up a `dump`, before the first fit. Returns False for anything else."""
        sizes, width = np.diff(self._offsets), len(self._offsets) - 1 + len(_BINS)
        count, rest = divmod(len(data) - self._effects.nbytes, 4 * width)
        if self.is_fitted or rest or not 0 < count <= _DUMPED_GROUPS:
            return False
        effects, groups = np.split(np.frombuffer(data, "<f4").astype(np.float32), [self._effects.size])
        features, waited = np.hsplit(groups.reshape(count, width), [len(sizes)])
        bounds = (effects, 9e-7, 1001), (features, 0, sizes), (waited, 0, 1e9)
        if not all(((low <= values) & (values < high)).all() for values, low, high in bounds):
            return False
        self._effects = effects = effects.reshape(self._effects.shape)
        effects[self._kinds :] = effects[self._kinds :].clip(1 / _GREATEST_EFFECT, _GREATEST_EFFECT)
        numbers, rows = zip(
            *(self._group_of(tuple(each)) for each in features.astype(int).tolist()), strict=True
        )
        self._waited = np.zeros((len(self._groups), len(_BINS)), np.float32)
        self._waited[list(numbers)] = waited
        for own, waits in zip(map(list, rows), waited, strict=True):  # the reuses that give these effects
            self._reuses[own] += waits * effects[own].prod(0)
        self.worth = _worth(effects[: self._kinds].astype(float), effects).tolist()
        return True

    @property
    def is_fitted(self) -> bool:
        return len(self._waited) > 0

    def _group_of(self, features: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        if features not in self._groups:
            rows = tuple(map(int.__add__, features, self._offsets))
            self._groups[features] = len(self._groups), rows
            self._rows.extend(rows)
        return self._groups[features]

    def _count(self, rows: Array, now: int) -> None:
        """Add the waiting and the reuses since the last fit to the faded counts, and forget old waits."""
        columns = (self._began, self._ended_at_age, self._group, self._weight)
        began, ended_at_age, group, weight = map(np.array, columns)
        weight /= weight.mean()
        kept = 0.5 ** ((now - self._fitted_at) / HALF_LIFE)

        # A wait counts for a whole bin when it passes the middle of that bin.
        first, last = (began.searchsorted(time - _MIDDLES, "right") for time in (self._fitted_at, now))
        bins = _BINS.repeat(last - first)
        waits = np.arange(len(bins)) + (last - (last - first).cumsum())[bins]
        passed = weight[waits] * (ended_at_age[waits] >= _MIDDLES[bins])
        waited = np.zeros((len(self._groups), len(_BINS)), np.float32)
        waited[: len(self._waited)] = self._waited * kept
        np.add.at(waited.reshape(-1), group[waits] * len(_BINS) + bins, passed.astype(np.float32))

        waits = np.array(self._reused)
        bins = _EDGES.searchsorted(ended_at_age[waits], "right") - 1
        self._reuses *= kept
        np.add.at(self._reuses, (rows[:, group[waits]], bins), weight[waits])

        self._waited, self._fitted_at = waited, now
        old = int(began.searchsorted(began[-1] - HORIZON))
        self._forgotten += old
        del self._reused[:]
        for column in columns:
            del column[:old]


def _curve(seen: Array, waited: Array) -> Array:
    """Reuses in each bin. Where there is little to go by, a bin follows the one before it."""
    curves = []
    for reuses, waits in zip(seen.tolist(), waited.tolist(), strict=True):
        rate = _FIRST_RATE
        curves.append([rate := (r + 1) / (w + 1 / rate) for r, w in zip(reuses, waits, strict=True)])
    return np.array(curves).clip(1e-6, 1e3)


def _effect(seen: Array, expected: Array) -> Array:
    """By what factor each value of a feature changes the rate: over all ages, and then around each."""
    overall = _ratio(seen.sum(1, keepdims=True), expected.sum(1, keepdims=True), _EFFECT_PRIOR)
    effect: Array = overall * _ratio(seen @ _NEIGHBOURS, expected @ _NEIGHBOURS * overall, _SHAPE_PRIOR)
    return effect.clip(1 / _GREATEST_EFFECT, _GREATEST_EFFECT)


def _ratio(seen: Array, expected: Array, prior: int) -> Array:
    """Return `(seen + prior) / (expected + prior)`, after moving `seen` one standard deviation closer."""
    deviation = np.sqrt(expected)
    ratio: Array = (seen - (seen - expected).clip(-deviation, deviation) + prior) / (expected + prior)
    return ratio


def _hits(rates: Array) -> Array:
    """The chance that a wait ends in each bin."""
    hits: Array = np.exp(rates - rates.cumsum(-1)) * -np.expm1(-rates)
    return hits


def _worth(curves: Array, effects: Array) -> Array:
    """[kind, row, bin]: for a kind, its best ratio of hits to time kept, over all ages to keep it until.

    For another feature, its mean effect on those hits.
    """
    rates = curves.clip(max=20)  # or the chance to wait on would underflow
    ahead = _hits(rates)[:, None] * _FROM  # [kind, from, bin]
    ratios = ahead.cumsum(2) / ((ahead * (_WIDTHS / rates)[:, None]).cumsum(2) + 1e-300)
    ahead *= ratios.argmax(2)[:, :, None] >= _BINS
    worth: Array = effects @ (ahead / ahead.sum(2, keepdims=True)).transpose(0, 2, 1)
    worth[:, : len(curves)] = ratios.max(2)[:, None]
    return worth
