"""Building the wheel in a test."""

import os

from tests import CHECKOUT


def quick_build_environment(scratch):
    # The checkout's compiled dependencies save minutes.
    env = os.environ | {"CARGO_TARGET_DIR": str(CHECKOUT / "agent/target")}
    # So does leaving the agent's own code unoptimised.
    wrapper = scratch / "rustc-wrapper"
    wrapper.write_text('#!/bin/sh\nexec "$@" -C opt-level=0\n')
    wrapper.chmod(0o755)
    env["RUSTC_WORKSPACE_WRAPPER"] = str(wrapper)
    env.pop("SHOTRELAY_AGENT", None)
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return env
