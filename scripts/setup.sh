#!/bin/sh
# Builds .venv/bin/shotrelay. It needs no root, and writes only here and to the package caches.
set -eu
cd "$(dirname "$0")/.."

missing() {
    echo "$1" >&2
    exit 1
}

python=
for candidate in python3 python3.13 python3.12 python3.11 python3.14; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        python=$(command -v "$candidate")
        break
    fi
done
[ -n "$python" ] ||
    missing "Python 3.11 or newer is missing: run 'apt install python3' or 'dnf install python3.11'"
command -v cc >/dev/null ||
    missing "A C compiler is missing: run 'apt install build-essential' or 'dnf install gcc glibc-static'"
cargo --version >/dev/null 2>&1 ||
    missing "Rust is missing: run 'curl --proto =https -sSf https://sh.rustup.rs | sh'"

needed=$(sed -n 's/^rust-version = "1\.\([0-9]*\).*/\1/p' agent/Cargo.toml)
[ "$(cargo --version | cut -d. -f2)" -ge "$needed" ] ||
    missing "Rust 1.$needed or newer is missing: run 'rustup update stable', or see https://rustup.rs"
[ "$(cc -print-file-name=libc.a)" != libc.a ] ||
    missing "The static C library is missing: run 'dnf install glibc-static' or 'apt install libc6-dev'"

if ! uv --version >/dev/null 2>&1; then
    echo "Installing uv into .tools/"
    rm -rf .tools
    if "$python" -m pip --version >/dev/null 2>&1; then
        "$python" -m pip install --quiet --disable-pip-version-check --target .tools uv
    elif "$python" -m venv .tools >/dev/null 2>&1; then
        .tools/bin/pip install --quiet --disable-pip-version-check uv
    else
        "$python" scripts/fetch_uv.py .tools/bin ||
            missing "uv is missing: run 'apt install python3-venv', or see https://docs.astral.sh/uv/"
    fi
    PATH=$PWD/.tools/bin:$PATH
fi

[ -x .venv/bin/shotrelay ] || echo "Installing the packages and building the agent (a few minutes)"
export UV_PYTHON_DOWNLOADS=never
[ -x .venv/bin/python ] || uv venv --quiet --clear --python "$python" .venv
uv sync --quiet --frozen
# uv leaves compiling to the first import. If that can't write, every start would compile again.
if [ -n "${PYTHONDONTWRITEBYTECODE:-}" ] && [ ! -e .venv/compiled ]; then
    env -u PYTHONDONTWRITEBYTECODE .venv/bin/python -c \
        'import shotrelay.cli.main, croniter, rich.progress, shotrelay.cli.commands.sync, shotrelay.sites.remote, shotrelay.sources.s3'
    touch .venv/compiled
fi
