import random

import pytest

from fibmirror.translate import weights


@pytest.mark.parametrize(
    ("given", "fitted"), [([1, 3], [1, 3]), ([254, 254], [1, 1]), ([254, 253], [1, 1]), ([7], [1])]
)
def test_weights_are_reduced(given, fitted):
    assert weights.fit(given, 256) == fitted


def test_scaled_weights_keep_every_hop_within_one_percentage_point():
    rng = random.Random(1)
    for _ in range(500):
        given = [rng.randint(1, 255) for _ in range(rng.randint(2, 16))]
        fitted = weights.fit(given, 256)
        assert sum(fitted) <= 256
        for was, now in zip(given, fitted, strict=True):
            assert now >= 1
            assert abs(was / sum(given) - now / sum(fitted)) <= 0.01


@pytest.mark.parametrize("given", [[1] * 257, [65535] + [1] * 10])
def test_weights_that_cannot_be_kept_are_refused(given):
    assert weights.fit(given, 256) is None
