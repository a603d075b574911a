from shotrelay.embedded import housekeeping


def test_a_long_log_is_moved_aside_while_its_writer_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(housekeeping, "_LARGEST_SERVICE_LOG", 5)
    with (path := tmp_path / "log").open("ab", buffering=0) as log:
        for line in (b"one\n", b"two\n", b"six\n"):
            log.write(line)
            housekeeping.shorten(path)

    assert (path.read_text(), (tmp_path / "log.1").read_text()) == ("six\n", "one\ntwo\n")
