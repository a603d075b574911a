"""The wheel, installed outside the checkout, runs the demo."""

import re
import subprocess
import sys
import zipfile

import psutil
import pytest

from tests import CHECKOUT
from tests.support.building import quick_build_environment, reuse_bytecode
from tests.support.needs import need_program

pytestmark = pytest.mark.slow


@pytest.mark.timeout(1200)
def test_the_demo_passes_from_a_wheel_built_from_the_sdist(tmp_path):
    uv = need_program("uv")
    env = quick_build_environment(tmp_path)

    def run(*argv):
        result = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run(uv, "build", "--out-dir", "dist", CHECKOUT)
    (wheel,) = tmp_path.glob("dist/*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.startswith("shotrelay-")} == {"shotrelay"}
    run(uv, "venv", "--python", sys.executable, "venv")
    constraints = CHECKOUT / "requirements.txt"
    install = (uv, "pip", "install", "--python", "venv", "--constraints", constraints)
    run(*install, wheel)
    refusal = subprocess.run([tmp_path / "venv/bin/shotrelay", "demo"], capture_output=True)
    assert refusal.returncode == 2 and b"moto[s3]" in refusal.stderr
    run(*install, f"{wheel}[demo]")
    reuse_bytecode(tmp_path / "venv")
    (tmp_path / "tmp").mkdir()
    env["TMPDIR"] = str(tmp_path / "tmp")

    output = run("venv/bin/shotrelay", "demo", "--exit")

    assert "synthetic" in output
    assert re.search(r"iter/3/134173/1 at nii: verified after", output)
    assert all(f"files at {site} equal the source's" in output for site in ("rec", "nii"))
    assert re.search(r"http://127\.0\.0\.1:\d+\nLogin: admin  Password: \S{16}", output)
    assert not list((tmp_path / "tmp").glob("shotrelay-demo-*"))
    commands = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    assert [command for command in commands if str(tmp_path) in command] == []
