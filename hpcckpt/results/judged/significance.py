"""The one statistical test, behind every "faster", "slow node", "regression" and "no difference".

It is Yuen's t-test on the logarithms of the times. That leaves out the fastest and the slowest
fifth of each side, so a stalled checkpoint neither makes a difference nor hides one. The 5% chance
of a false alarm is shared among all the comparisons of a question (Bonferroni).
"""

import math
import statistics
import warnings
from collections.abc import Sequence
from typing import NamedTuple

FALSE_ALARMS = 0.05
_TRIM = 0.2
_TRIMMED_SPREAD = 0.83  # What the test sees of the spread of single values, if they are normal.
_WORTH_SAYING = 1.05  # A smaller ratio is not called a difference, however certain it is.
_SAME = 1.10  # Two sides are the same if their ratio is known to lie within this.
_SAFE_SHARE = 0.7  # A range this much narrower than it need be decides four times in five.
_USUAL_SPREAD = 0.1  # Assumed where one checkpoint shows none.
_MOST_NEEDED = 10_000


class Difference(NamedTuple):
    """The ratio of two typical times, and the range that the true one lies in."""

    ratio: float
    low: float
    high: float
    checkpoints: int  # On the side that has fewer.
    error: float  # The standard error of the ratio's logarithm.
    comparisons: float
    mean_ratio: float  # Of the mean times, which include stalled checkpoints, as the rates do.

    @property
    def is_longer(self) -> bool:
        return self.low > 1 and self.ratio > _WORTH_SAYING

    @property
    def is_shorter(self) -> bool:
        return self.high < 1 and self.ratio < 1 / _WORTH_SAYING

    @property
    def is_real(self) -> bool:
        return self.is_longer or self.is_shorter

    @property
    def is_same(self) -> bool:
        return not self.is_real and self.low > 1 / _SAME and self.high < _SAME

    def is_a_fall_by(self, share: float) -> bool:
        """Whether the rate is really lower, and typically by more than this share."""
        return self.is_longer and 1 / self.ratio < 1 - share

    def needed(self, boundary: float = 1.0) -> int:
        """About how many checkpoints would show the true ratio to be above or below `boundary`.

        If the two are close, it is as many as would show that they are the same.
        """
        import numpy as np
        from scipy import stats

        distance = abs(math.log(self.ratio / boundary))
        wanted = _SAFE_SHARE * max(distance, math.log(_SAME) - distance)
        counts = np.unique(np.geomspace(self.checkpoints + 1, _MOST_NEEDED, 50).astype(int))
        kept = counts - 2 * (_TRIM * counts).astype(int)
        quantiles = stats.t.isf(FALSE_ALARMS / self.comparisons / 2, 2 * (kept - 1))
        enough = counts[quantiles * self.error * np.sqrt(self.checkpoints / counts) <= wanted]
        return int(min(enough, default=_MOST_NEEDED))

    def remark(self, boundary: float = 1.0) -> str:
        """What a table says of a difference that is not real, or not known to pass `boundary`."""
        if boundary != 1 or not self.is_same:
            return f"too noisy; needs {self.needed(boundary):,} checkpoints"
        if not 1 / _SAME < self.mean_ratio / self.ratio < _SAME:
            return "same speed, except for stalled checkpoints"
        return "no real difference"


def typical(times: Sequence[float]) -> float:
    """The value that the test compares: a geometric mean, without the extremes."""
    left_out = int(_TRIM * len(times))
    return statistics.geometric_mean(sorted(times)[left_out : len(times) - left_out])


def difference(times: Sequence[float], base: Sequence[float], comparisons: int = 1) -> Difference:
    """`comparisons` counts all that are made to answer the same question, this one among them."""
    return differences([times], base, comparisons)[0]


def against_earlier(time: float, earlier: Sequence[float], comparisons: float) -> Difference:
    """Tests a single time, which is assumed to vary as much as the earlier ones do."""
    [found] = differences([[time]], earlier, comparisons, vary_alike=True)
    factor = (found.high / found.ratio) ** (1 / _TRIMMED_SPREAD)
    return found._replace(low=found.ratio / factor, high=found.ratio * factor)


def differences(
    rows: Sequence[Sequence[float]],
    base: Sequence[float],
    comparisons: float,
    vary_alike: bool = False,
) -> list[Difference]:
    """Tests several rows of equal length in one call, each against the same base."""
    ratios = [typical(row) / typical(base) for row in rows]
    means = [statistics.fmean(row) / statistics.fmean(base) for row in rows]
    count = len(base) if vary_alike else min(len(rows[0]), len(base))
    if count < 2:
        error = _USUAL_SPREAD * math.sqrt(2)
        return [
            Difference(ratio, 0.0, math.inf, count, error, comparisons, mean)
            for ratio, mean in zip(ratios, means, strict=True)
        ]

    import numpy as np  # Both are slow to import, and many reports compare nothing.
    from scipy import stats

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of equal values.
        test = stats.ttest_ind(
            np.log(rows), np.log([base]), axis=1, equal_var=vary_alike, trim=_TRIM
        )
        bounds = test.confidence_interval(1 - FALSE_ALARMS / comparisons)
        half_widths = np.nan_to_num((bounds.high - bounds.low) / 2)
        errors = np.nan_to_num(half_widths / stats.t.isf(FALSE_ALARMS / comparisons / 2, test.df))
        factors = np.exp(half_widths)
    columns = zip(ratios, factors.tolist(), errors.tolist(), means, strict=True)
    return [
        Difference(ratio, ratio / factor, ratio * factor, count, error, comparisons, mean)
        for ratio, factor, error, mean in columns
    ]
