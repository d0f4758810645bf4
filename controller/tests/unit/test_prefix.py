import random

import pytest

from fibmirror.kernel import prefix


@pytest.mark.parametrize("text", ["0.0.0.0/0", "198.18.0.0/15", "::/0", "2001:db8::1/128"])
def test_text_survives_the_round_trip(text):
    assert prefix.show(prefix.parse(text)) == text


def test_prefixes_sort_by_address_and_then_by_length():
    texts = ["10.0.0.0/8", "10.0.0.0/9", "10.0.0.1/32", "10.128.0.0/9", "11.0.0.0/8"]
    assert sorted(random.Random(1).sample(texts, 5), key=prefix.parse) == texts


def test_a_prefix_covers_itself_and_longer_ones_inside_it():
    outer = prefix.parse("10.0.0.0/9")
    inside = {
        "10.0.0.0/9": True,
        "10.127.0.0/16": True,
        "10.128.0.0/16": False,
        "10.0.0.0/8": False,
    }
    assert {text: prefix.covers(outer, prefix.parse(text)) for text in inside} == inside


def test_spanning_holds_each_value_of_a_range_once():
    rng = random.Random(1)
    for start, end in [(0, 256), *(sorted(rng.sample(range(257), 2)) for _ in range(200))]:
        spans = prefix.spanning(start, end, 1)
        values = [first + i for first, length in spans for i in range(1 << 8 - length)]
        assert values == list(range(start, end))
