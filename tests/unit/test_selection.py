"""Narrowing and joining selections never gains or loses a file."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shotrelay.config.units import parse_age, parse_shots
from shotrelay.domain.selection import Selection, merged, regex

FILES = list(itertools.product("ab", (None, 1, 2, 3), ("x", "xy", "y")))


def some(values, kind):
    return st.none() | st.lists(values, min_size=1, max_size=2).map(kind)


plain = st.builds(
    Selection,
    some(st.sampled_from("ab"), frozenset),
    some(st.sampled_from([(1, 1), (1, 2), (3, 3), (2, 3)]), merged),
    some(st.sampled_from(["x", "x*", "*y"]), tuple),
)
selections = plain | st.builds(lambda a, b: a.minus(b) or a, plain, plain)


def chosen(selection):
    if selection is None:
        return set()
    left_out = set().union(*map(chosen, selection.without))
    return {
        (campaign, shot, name)
        for campaign, shot, name in set(FILES) - left_out
        if campaign in (selection.campaigns or campaign)
        and (not selection.shots or any(shot in range(a, b + 1) for a, b in selection.shots))
        and re.match(regex(selection.diagnostics or ["*"]), name)
    }


@given(selections, selections)
def test_selections_behave_as_sets(one, other):
    assert chosen(one.minus(other)) == chosen(one) - chosen(other)
    assert not one.covers(other) or chosen(one) >= chosen(other)
    both = chosen(one.within(other)) if one.meets(other) else set()
    assert both == chosen(one) & chosen(other)
    assert Selection.from_json(json.loads(json.dumps(one.as_json()))) == one


def test_a_list_of_shots_is_read_as_it_was_typed():
    assert parse_shots("41077, 41000-41050,\uff14\uff11\uff10\uff15\uff11,") == (
        (41000, 41051),
        (41077, 41077),
    )
    with pytest.raises(ValueError, match="could mark thousands"):
        parse_shots("41,077")


def test_an_age_may_be_in_years():
    assert [parse_age(age).days for age in ("1y", "6 months", "90d", "0")] == [365, 180, 90, 0]
