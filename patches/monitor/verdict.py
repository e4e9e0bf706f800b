"""From pairs of steps, one with mc2 and one without, to a speedup, its interval and a verdict."""

import math
from collections.abc import Sequence
from typing import Any

import mpmath
import numpy as np

from .step_meter import Step

FASTER, SLOWER, NO_DIFFERENCE = "faster", "slower", "no difference"
CONFIDENCE = 0.99
ARMS = ("with_mc2", "without_mc2")
_MOST_FOR_SLOPE = 1000  # pairs. Each is set against every other

Pair = tuple[Step, Step]
"""In the order of ``ARMS``."""


def judge(pairs: Sequence[Pair]) -> dict[str, Any]:
    """A trimmed mean of the pairs' log ratios, with Tukey and McLaughlin's t interval.

    A pair shares the machine's state of the moment. Trimming a tenth at either end leaves out a stall.
    """
    result: dict[str, Any] = {"verdict": None, "speedup": None, "interval": None, "confidence": CONFIDENCE}
    result |= {"pairs": len(pairs), **{arm: _figures([pair[i] for pair in pairs]) for i, arm in enumerate(ARMS)}}
    if not pairs:
        return result
    times, tokens = (np.log(x) for x in zip(*(_times_and_tokens(pair) for pair in pairs), strict=True))
    longer = tokens[:, 1] - tokens[:, 0]
    times -= _slope(longer, times[:, 1] - times[:, 0]) * (tokens - tokens.mean())
    gains, cut = times[:, 1] - times[:, 0], len(pairs) // 10
    kept = gains.argsort()[cut : len(pairs) - cut]
    for arm, mean in zip(ARMS, times[kept].mean(0), strict=True):
        result[arm]["step_ms"] = 1e3 * math.exp(mean)
    gain = gains[kept].mean()
    result["speedup"] = math.exp(gain)
    if (margin := _margin(gains.clip(gains[kept[0]], gains[kept[-1]]), len(kept), longer)) is not None:
        low, high = result["interval"] = [math.exp(gain - margin), math.exp(min(gain + margin, 700))]
        result["verdict"] = FASTER if low > 1 else SLOWER if high < 1 else NO_DIFFERENCE
    return result


def _figures(steps: Sequence[Step]) -> dict[str, Any]:
    return {
        "step_ms": None,
        "peak_bytes": max((step.peak_bytes for step in steps), default=0) or None,
        "measured_ms": [1e3 * step.seconds for step in steps],
    }


def _times_and_tokens(pair: Pair) -> tuple[list[float], list[int]]:
    is_counted = all(step.tokens for step in pair)
    return [step.seconds for step in pair], [step.tokens if is_counted else 1 for step in pair]


def _slope(x: np.ndarray, y: np.ndarray) -> float:
    """Theil and Sen's: the median of the slopes between any two points, which a stall does not move."""
    first, second = np.triu_indices(min(len(x), _MOST_FOR_SLOPE), 1)
    run, rise = x[second] - x[first], y[second] - y[first]
    differs = abs(run) > 1e-9
    return float(np.median(rise[differs] / run[differs])) if differs.any() else 0.0


def _margin(clipped: np.ndarray, kept: int, longer: np.ndarray) -> float | None:
    """Half the interval, or None if the pairs are too few to tell mc2's effect from noise and from that of length."""
    has_slope = bool(longer.any())
    freedom = kept - 1 - has_slope
    if freedom < 1 or (has_slope and longer.std() < 1e-9):
        return None
    variance = ((clipped - clipped.mean()) ** 2).sum() / (kept * freedom)
    if has_slope:  # the slope's own error counts as far as one arm had the longer steps
        variance *= 1 + longer.mean() ** 2 / longer.var()
    return max(_student_t(freedom) * math.sqrt(variance), 1e-9)  # below that lies only rounding


def _student_t(freedom: int) -> float:
    """The t that is exceeded, in either direction, with a probability of 1 - ``CONFIDENCE``."""
    freedom = min(freedom, 200)  # beyond that it falls by only 1%, and the series converges badly

    def excess(t: Any) -> Any:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True) - (1 - CONFIDENCE)

    return float(mpmath.findroot(excess, (2, 70), solver="bisect", tol=1e-8))
