"""A stream comes out whole and in order, however far it is read ahead."""

import random

import pytest

from shotrelay.steps.scan.read_ahead import Groups


def test_a_group_ends_at_either_limit():
    words = ["a", "b", "c", "long one", "d", "ef", "ghi", "j"]

    groups = list(Groups(words, most=3, length=5))

    assert groups == [["a", "b", "c"], ["long one"], ["d", "ef", "ghi"], ["j"]]


def test_reading_ahead_takes_an_item_for_each_one_passed_on_until_the_next_group_is_full():
    stream = iter("abcdefg")
    groups = Groups(stream, most=2, length=100)
    assert next(iter(groups)) == ["a", "b"]

    assert list(groups.reading_ahead("x")) == ["x"]
    assert next(stream) == "d"
    assert list(groups.reading_ahead("xyz")) == ["x", "y", "z"]
    assert next(stream) == "f"


@pytest.mark.parametrize("seed", range(5))
def test_reading_ahead_does_not_change_the_groups(seed):
    chance = random.Random(seed)
    items = [[number] * chance.randint(0, 9) for number in range(200)]
    groups, found = Groups(items, most=4, length=15), []

    for group in groups:
        found.append(group)
        list(groups.reading_ahead(group[: chance.randint(0, 4)]))

    assert found == list(Groups(items, most=4, length=15))
    assert [item for group in found for item in group] == items
