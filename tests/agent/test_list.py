import itertools
import os
import struct

import pytest

from tests.agent.driver import Refused, eventually, write


def keys(listing):
    return sorted(row[0] for row in listing["files"])


def test_files_symlinks_and_only_empty_directories_are_listed(site):
    write(site.root, {"full/file": b"abc"})
    (site.root / "full/file").chmod(0o4750)
    (site.root / "full/empty").mkdir()
    (site.root / "link").symlink_to("full")
    os.mkfifo(site.root / "pipe")
    listing = site.agent.listing(site.root)
    rows = {row[0]: row[1:] for row in listing["files"]}
    assert {key: row[:2] for key, row in rows.items()} == {
        "full/file": ["file", 3],
        "full/empty/": ["directory", 0],
        "link": ["symlink", 4],
    }
    assert rows["full/file"][2:4] == [(site.root / "full/file").stat().st_mtime_ns, 0o750]
    assert listing["skipped"] == [["pipe", "it is a FIFO"]]


def test_a_tree_that_many_threads_share_is_listed_once(site):
    files = {f"{a}/{b}/{c}/{n}": b"" for a, b, c, n in itertools.product(range(7), repeat=4)}
    write(site.root, files)
    assert keys(site.agent.listing(site.root)) == sorted(files)


def test_a_name_that_is_not_text_comes_as_hex(site):
    write(site.root, {"\udcff": b""})
    assert keys(site.agent.listing(site.root)) == [{"hex": "ff"}]


def test_the_token_moves_even_if_size_and_mtime_are_put_back(site):
    write(site.root, {"a": b"one"})
    [before] = site.scan()

    def rewritten():
        write(site.root, {"a": b"two"})
        os.utime(site.root / "a", ns=(0, before["mtime_ns"]))
        return site.scan()[0]["token"] != before["token"]

    assert eventually(rewritten)


def test_prefixes_select_top_level_names(site):
    write(site.root, {"a/1": b"", "ab/2": b"", "b/3": b"", "top": b""})
    assert keys(site.agent.listing(site.root, ["a", "top", "absent", "a"])) == ["a/1", "top"]
    with pytest.raises(Refused, match="not a path below the source"):
        site.agent.listing(site.root, [".."])


def test_top_only_names_the_directories(site):
    write(site.root, {"b/1": b"", "a/deep/2": b"", "top": b""})
    (site.root / "link").symlink_to("a")
    found = site.agent.call("list", root=site.root, prefixes=None, top_only=True)
    assert found == {"directories": ["a", "b"]}


@pytest.mark.parametrize("mode", [0o000, 0o400])
def test_an_unreadable_directory_is_reported_and_the_rest_listed(site, plain_agent, mode):
    write(site.root, {"locked/1": b"", "open/2": b""})
    (site.root / "locked").chmod(mode)
    listing = plain_agent.listing(site.root)
    (site.root / "locked").chmod(0o700)
    assert keys(listing) == ["open/2"]
    assert [key for key, _ in listing["unreadable"]] == ["locked/"]


def test_a_missing_root_is_a_permanent_error(site):
    with pytest.raises(Refused, match=r"^permanent: .*does not exist"):
        site.agent.listing(site.root / "absent")


def test_prefixes_and_children_go_deep_and_follow_no_symlink(site):
    write(site.root, {"a/b/c/1": b"", "a/b/file": b"", "a/bb/2": b""})
    (site.root / "link").symlink_to("a")

    def children(folder):
        return dict(site.agent.call("children", root=site.root, folder=folder)["directories"])

    assert keys(site.agent.listing(site.root, ["a/b/c", "link/bb", "a/no/x"])) == ["a/b/c/1"]
    assert children("a/b/") == {"c": (site.root / "a/b/c").stat().st_ctime_ns}
    assert children("").keys() == {"a"}
    assert children("link/") == children("a/../") == children("absent/") == {}


def acl(group, named_user):
    """Of a file with mode 644, as the kernel keeps it."""
    entries = [(1, 6, -1), (2, named_user, 4242), (4, group, -1), (16, 4, -1), (32, 4, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.mark.parametrize("prefixes", [None, ["folder/inner"]])
@pytest.mark.parametrize(
    ("above", "folder", "file", "its_acl", "mode"),
    [
        (0o711, 0o755, 0o644, None, 0o644),
        (0o700, 0o755, 0o644, None, 0o600),
        (0o755, 0o700, 0o644, None, 0o600),
        (0o755, 0o711, 0o644, None, 0o600),
        (0o755, 0o750, 0o644, None, 0o640),
        (0o755, 0o755, 0o604, None, 0o600),
        (0o755, 0o755, 0o644, acl(group=4, named_user=4), 0o644),
        (0o755, 0o755, 0o644, acl(group=0, named_user=4), 0o600),
        (0o755, 0o755, 0o644, acl(group=4, named_user=0), 0o600),
    ],
)
def test_a_mode_is_listed_without_what_folders_and_acls_deny(
    site, prefixes, above, folder, file, its_acl, mode
):
    write(site.root, {"folder/inner/file": b"abc"})
    (site.root / "folder/inner/file").chmod(file)
    if its_acl:
        os.setxattr(site.root / "folder/inner/file", "system.posix_acl_access", its_acl)
    (site.root / "folder").chmod(folder)
    site.root.parent.chmod(above)

    (listed,) = site.agent.listing(site.root, prefixes=prefixes)["files"]

    assert listed[4] == mode


def listed(site, part, follow, prefixes=None):
    call = site.agent.start("list", root=site.root, prefixes=prefixes, follow=follow)
    site.agent.finish(call)
    return sorted(row for event in site.agent.events[call] for row in event[part])


def test_links_that_lead_out_are_named_or_followed_but_never_in_a_circle(site):
    disk = site.root.parent / "disk"
    write(disk, {"data/1": b"", "beside": b"abc"})
    write(site.root, {"a/2": b""})
    inside = {"a/up": "..", "a/abs": site.root / "a/2", "a/nothing": "../no", "a/via": "../far/1"}
    outside = {"far": "../disk/data", "a/top": "/", "lost": "../no/x", "odd": "a/up/../disk/beside"}
    for key, target in (inside | outside).items():
        (site.root / key).symlink_to(target)
    for name, target in {"same": "1", "out": "../beside", "back": site.root}.items():
        (disk / "data" / name).symlink_to(target)

    assert listed(site, "outside", False) == sorted(outside)
    assert listed(site, "dangling", False) == ["a/nothing"]
    assert {row[0]: row[1] for row in listed(site, "files", True)} == {
        **dict.fromkeys([*inside, "far/same"], "symlink"),
        **dict.fromkeys(["a/2", "far/1", "far/out", "odd"], "file"),
    }
    assert [key for key, _ in listed(site, "skipped", True)] == ["a/top", "far/back"]
    assert [key for key, _ in listed(site, "unreadable", True, ["lost/x"])] == ["lost/x"]


@pytest.mark.parametrize("closed", [None, "disk", "disk/data", "source"])
@pytest.mark.parametrize("prefixes", [None, ["near/far/1", "near/one"]])
def test_what_is_followed_is_as_closed_as_the_link_and_its_target(site, closed, prefixes):
    write(site.root.parent, {"disk/data/1": b""})
    (site.root / "near").mkdir()
    (site.root / "near/far").symlink_to(site.root.parent / "disk/data")
    (site.root / "near/one").symlink_to(site.root.parent / "disk/data/1")
    if closed:
        (site.root / "near" if closed == "source" else site.root.parent / closed).chmod(0o700)

    modes = [row[4] for row in listed(site, "files", True, prefixes)]

    assert modes == [0o600 if closed else 0o644] * 2
