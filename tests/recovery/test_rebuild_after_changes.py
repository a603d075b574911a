"""What has happened to a store's copies since their receipts were written survives a rebuild."""

from pathlib import Path

from tests.support.world import write


def test_a_file_whose_name_a_folder_took_is_found_under_its_new_name(world):
    world.site("rec")
    source = world.directory("rec", ["rec"], {"a": b"a file", "c": b"other"}, layout="plain")
    world.run("sync")
    backup = world.json("catalog", "backup")["path"]
    (source / "a").unlink()
    write(source, {"a/b": b"in a folder"})
    world.run("sync", "--yes")

    world.run("catalog", "restore", backup, "--replace")
    world.run("catalog", "rebuild")

    (file,) = world.json("locate", "lhd", "--key", "a")["files"]
    assert Path(file["paths"]["rec"]).read_bytes() == b"a file"
