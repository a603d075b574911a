"""Builds the agent as one static program, and puts it into the wheel beside `shotrelay`."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

AGENT = "shotrelay-agent"


class AgentHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        cargo = shutil.which("cargo") or shutil.which(Path.home() / ".cargo/bin/cargo")
        if not cargo:
            sys.exit("shotrelay needs Rust to build its agent: install it from https://rustup.rs")
        crate = Path(self.root) / "agent"
        target_dir = Path(os.environ.get("CARGO_TARGET_DIR", crate / "target")).absolute()
        about = subprocess.run([cargo, "-vV"], capture_output=True, text=True, check=True).stdout
        host = about.partition("host: ")[2].split()[0]
        # With an explicit target, the flag spares the procedural macros, which can't be static.
        subprocess.run(
            [cargo, "build", "--release", "--locked", "--target", host, "--target-dir", target_dir],
            cwd=crate,
            env=os.environ | {"RUSTFLAGS": "-C target-feature=+crt-static"},
            check=True,
        )
        build_data["shared_scripts"][str(target_dir / host / "release" / AGENT)] = AGENT
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{platform.machine()}"
