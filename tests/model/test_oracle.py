"""The model test's own checks can fail: each wrong is done here without telling the oracle."""

import itertools
import os
import subprocess

import pytest

from tests.model.game import Game, Tally
from tests.model.model import Shape
from tests.model.moves import source
from tests.model.sources import NAME, flipped
from tests.model.trees import TEAM, USERS, read_tree
from tests.support.needs import need_root

pytestmark = pytest.mark.slow

_STRANGER = 4343


def test_each_wrong_is_caught(new_model):
    with new_model(Shape("directory", "lhd", "files", "files")) as model:
        Game(model, 1, Tally()).open()
        key = min(key for key, file in model.claims.files.items() if file["sites"])
        near, far = (store.disk / NAME / key for store in model.stores.values())
        good = model.source.files[key]

        def faults():
            model.faults.clear()
            model.forget()
            model.check()
            return set(model.faults)

        assert faults() == set()

        far.write_bytes(flipped(good.data, 0))
        assert faults() == {"a verified path lacks its bytes"}
        near.write_bytes(b"")
        assert faults() == {"a verified path lacks its bytes", "verified bytes are lost"}
        for copy in (near, far):
            copy.write_bytes(good.data)

        near.chmod(0o600)
        assert faults() == {"an open file's copy is closed"}
        near.chmod(0o646)
        assert faults() == {"others may write"}
        near.chmod(0o644)

        (model.source.top / key).chmod(0o600)
        assert faults() == set()
        model.oracle.note_closing("far", model.source_tree())
        assert "closed copies are open" in faults()
        (model.source.top / key).chmod(0o644)

        source.put(model, key, model.new_file())
        assert faults() == set()
        model.oracle.scanned = True
        assert faults() == {"status exits with 0 though a file isn't verified"}


def test_rights_are_those_that_the_kernel_gives(tmp_path):
    need_root("to act as other users")
    kinds = itertools.product((0o755, 0o750, 0o705, 0o711), (0o644, 0o640, 0o604), (0, TEAM))
    for number, (folder_mode, mode, group) in enumerate(kinds):
        file = tmp_path / str(number) / "file"
        file.parent.mkdir()
        file.touch()
        for path, its_mode in ((file, mode), (file.parent, folder_mode)):
            os.chown(path, -1, group)
            path.chmod(its_mode)
    tmp_path.chmod(0o755)
    items = read_tree(tmp_path).items
    script = "for f; do [ -r $f ] && echo $f read; [ -r ${f%/*} ] && echo $f list; done; true"
    for user, groups in USERS.items():
        told = subprocess.check_output(
            ["sh", "-c", script, "sh", *items],
            user=_STRANGER,
            group=_STRANGER,
            extra_groups=groups,
            cwd=tmp_path,
            text=True,
        )
        rights = {
            f"{path} {r}" for path, item in items.items() for u, r in item.rights if u == user
        }
        assert set(told.splitlines()) == rights
        assert 0 < len(rights) < 2 * len(items)
