"""Layouts, routes and the cutting of volumes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shotrelay import text
from shotrelay.domain import routes
from shotrelay.domain.layouts import LAYOUTS
from shotrelay.domain.volume_cuts import Limits, Missing, cut


@pytest.mark.parametrize(
    ("key", "place"),
    [
        ("2025-26th/Bolometer/948600-948699/Bolometer-948609-1.zip", ("26", 948609, "Bolometer")),
        ("1998_1st/Bolometer/7000-7099/Bolometer007012-001.dat", ("1", 7012, "Bolometer")),
        ("2003_7th/FIR1/0-99/FIR1000042-003.dat", ("7", 42, "FIR1")),
        ("2020-22nd/SX_80-A/1-99/SX_80-A-12-345.zip", ("22", 12, "SX_80-A")),
        ("2021-23rd/FIR1/1-99/FIR1-123456-001.zip\r", ("23", 123456, "FIR1")),
        ("2025-26th/FIR1/index.html", ("26", None, "FIR1")),
        ("2025-26th/index.html", ("26", None, None)),
        ("Bolometer-90912-1.zip", ("", 90912, "Bolometer")),
        ("2025-26th", ("", None, None)),
        ("index.html", ("", None, None)),
    ],
)
def test_lhd_keys(key, place):
    assert LAYOUTS["lhd"].place(key.encode()) == place


@pytest.mark.parametrize("layout", LAYOUTS)
@given(st.sampled_from([b"", b"2025-26th/"]), st.binary(), st.integers(0, 10**30))
def test_every_key_has_a_place_that_the_catalog_can_hold(layout, folder, name, shot):
    place = LAYOUTS[layout].place(folder + name + b"/x-%d-1.zip" % shot)

    assert place.shot is None or place.shot < 2**63
    assert b"\0" not in (place.campaign + (place.diagnostic or "")).encode()


@given(st.binary())
def test_any_key_prints_as_one_harmless_line(key):
    assert text.printable(key).replace("\u3000", " ").isprintable()


LINKS = [("tokyo", "rec"), ("rec", "nii"), ("rec", "qst"), ("tokyo", "eu"), ("eu", "nii")]


def test_a_route_crosses_each_link_once_and_only_where_needed():
    route = routes.leading_to(routes.reachable(LINKS, "tokyo"), ["nii", "qst"])

    assert route == {"tokyo": None, "rec": "tokyo", "nii": "rec", "qst": "rec"}


def test_a_route_goes_round_a_site_that_is_down():
    route = routes.leading_to(routes.reachable(LINKS, "tokyo", avoid={"rec"}), ["nii", "qst"])

    assert route == {"tokyo": None, "eu": "tokyo", "nii": "eu"}


@given(st.lists(st.lists(st.integers(0, 150), min_size=1, max_size=6), max_size=20))
def test_volumes_keep_order_limits_and_whole_shots(sizes_by_shot):
    pairs = [(shot, size) for shot, sizes in enumerate(sizes_by_shot) for size in sizes]
    files = [Missing(n, b"key", size, shot, True) for n, (shot, size) in enumerate(pairs)]

    cuts = list(cut(files, Limits(size=100, image_size=10**9)))

    assert [n for volume in cuts for n in volume.revisions] == list(range(len(files)))
    for volume in cuts:
        assert volume.size == sum(files[n].size for n in volume.revisions)
        assert volume.revisions
        assert volume.size <= 100 or len(volume.revisions) == 1
    for shot, sizes in enumerate(sizes_by_shot):
        holding = [v for v in cuts if any(files[n].shot == shot for n in v.revisions)]
        assert len(holding) == 1 or sum(sizes) > 100
