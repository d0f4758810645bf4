"""Scales a group's weights to what a target accepts."""

import math
from collections.abc import Sequence

TOLERANCE = 0.01


def fit(weights: Sequence[int], limit: int) -> list[int] | None:
    """Weights that sum to at most `limit`, keep every hop, and move no share by over TOLERANCE."""
    reduced = _reduce(weights)
    total = sum(reduced)
    if total <= limit:
        return reduced
    if len(reduced) > limit:
        return None
    ideal = [weight * limit / total for weight in reduced]
    scaled = [max(1, int(share)) for share in ideal]
    places = range(len(scaled))
    while sum(scaled) < limit:
        scaled[max(places, key=lambda i: ideal[i] - scaled[i])] += 1
    while sum(scaled) > limit:
        scaled[max((i for i in places if scaled[i] > 1), key=lambda i: scaled[i] - ideal[i])] -= 1
    if any(abs(scaled[i] - ideal[i]) > TOLERANCE * limit for i in places):
        return None
    return _reduce(scaled)


def _reduce(weights: Sequence[int]) -> list[int]:
    divisor = math.gcd(*weights)
    return [weight // divisor for weight in weights]
