"""The suite's own checks can fail: each is shown a wrong that it must find."""

import shutil
import subprocess
import sys

import pytest

from tests.chaos.gauge import Crowd, Gauge
from tests.support.world import eventually, flip

pytestmark = pytest.mark.slow


def test_a_false_verified_is_caught_while_the_run_goes_on(rig):
    rig.lay_out()
    rig.source(files := rig.files(2, 1000))
    run = rig.start()
    run.until("after", "publish")
    (rig.store() / "lhd" / min(files)).unlink()
    run.until("before", "release")

    eventually(lambda: rig.witness.findings)
    assert run.running
    with pytest.raises(AssertionError, match="is verified at rec, and isn't so in the store"):
        rig.witness.testify()


def test_each_wrong_in_a_finished_deployment_is_caught(rig):
    rig.lay_out("rec", ("nii", "volumes"), every=3600)
    rig.source(old := rig.files(2, 1000))
    rig.shot_source()
    rig.put_shot(7, 1000)
    rig.run("sync")
    rig.put({(key := min(old)): b"newer"})
    rig.settle()
    file, (image, _) = rig.store() / "lhd" / key, sorted(rig.store("nii").glob("lhd/*/*"))
    own = rig.store() / ".shotrelay"
    shutil.copytree(rig.store(), good := rig.root / "good")

    def caught(wrong, finding, check=rig.witness.testify):
        wrong()
        with pytest.raises(AssertionError, match=finding):
            check()
        shutil.rmtree(rig.store())
        shutil.copytree(good, rig.store())
        rig.witness.findings.clear()

    def tidy():
        rig.assert_tidy(seconds=0)

    caught(lambda: flip(file, 2), "isn't so in the store")
    caught(lambda: file.write_bytes(old[key]), r"\(5 B\) is verified at rec")
    caught(lambda: shutil.rmtree(own / "superseded"), r"\(1000 B\) is verified at rec")
    caught(lambda: shutil.rmtree(own / "receipts"), "has no receipt")
    caught(lambda: file.with_name("half").write_bytes(b"new"), "a reader finds")
    caught(next(rig.store().glob("iter/**/master.h5")).unlink, "finds a mix")
    caught(lambda: flip(image, 4100), "is verified at nii")
    flip(image, 4100)
    caught((own / ".scratch-1").mkdir, "files are left", tidy)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=rig.root):
        caught(lambda: None, "processes are left", tidy)
    rig.assert_whole()

    rig.links["rec"].forth += 200_000
    caught(lambda: None, "went to rec", rig.settle)
    caught(lambda: rig.put({"unsent": b"x"}), "rec differs from the source", rig.assert_whole)
    caught(lambda: rig.world.sql("UPDATE coverage SET verified_files = 9"), "status shows 9")


@pytest.mark.parametrize(
    ("step", "leaks"),
    [("b'x' * 10**6", ["it: memory"]), ("os.pipe(), os.pipe()", ["it: descriptors"]), ("0", [])],
)
def test_a_leak_is_caught(step, leaks):
    script = f"import os, sys\nkept = [(({step}), print(flush=True)) for _ in sys.stdin]"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-S", "-c", script], **pipes) as process:
        gauge = Gauge("it", process.pid)
        for _ in range(15):
            process.stdin.write(b"\n")
            process.stdout.readline()
            gauge.read()

    assert gauge.leaks == leaks


@pytest.mark.parametrize(
    ("step", "leaks"),
    [("b'x' * 10**6", ["memory"]), ("Popen(['cat'], stdin=end)", ["processes"]), ("0", [])],
)
def test_a_leak_beside_a_larger_process_is_caught(step, leaks):
    script = (
        "import os, sys\nfrom subprocess import Popen\nend, _ = os.pipe()\n"
        "if os.fork(): large = b'x' * 30 * 10**6; print(flush=True); os.wait()\n"
        f"else: kept = [(({step}), print(flush=True)) for _ in sys.stdin]"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-S", "-c", script], **pipes) as process:
        process.stdout.readline()
        crowd = Crowd("it", process.pid)
        for _ in range(15):
            process.stdin.write(b"\n")
            process.stdout.readline()
            crowd.read()

    assert "its largest process" in str(crowd)
    assert [leak.rpartition(": ")[2] for leak in crowd.leaks] == leaks
