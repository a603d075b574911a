"""What the Dockerfile makes, without Docker: its own lines, read and run on this machine."""

import json
import re
import shlex
import shutil
import string
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests import CHECKOUT
from tests.support.building import quick_build_environment
from tests.support.needs import need_program

_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass
class Image:
    env: dict = field(default_factory=lambda: {"PATH": _PATH})
    files: dict = field(default_factory=dict)
    """Each path in the image, and what this machine has for it."""
    folders: dict = field(default_factory=dict)
    """With their modes, which a new volume takes over."""
    entrypoint: list = field(default_factory=list)
    command: list = field(default_factory=list)
    workdir: str = "/"


def instructions(stage):
    text = re.sub(r"(?m)^#.*\n|\\\n", "", (CHECKOUT / "docker/Dockerfile").read_text())
    (lines,) = re.findall(rf"(?ms)^FROM \S+ AS {stage}\n(.*?)(?=^FROM |\Z)", text)
    return [line.split(" ", 1) for line in lines.splitlines() if line]


def make_context(into):
    """It knows only the forms that .dockerignore has: all, but for names, but for patterns."""
    everything, *rules = re.findall(r"(?m)^[^#\n].*", (CHECKOUT / ".dockerignore").read_text())
    assert everything == "*"
    names = {rule[1:] for rule in rules if rule.startswith("!")}
    patterns = [rule.removeprefix("**/") for rule in rules if not rule.startswith("!")]

    def ignored(folder, found):
        if Path(folder) == CHECKOUT:
            return set(found) - names
        return [name for name in found if any(map(Path(folder, name).match, patterns))]

    return shutil.copytree(CHECKOUT, into, symlinks=True, ignore=ignored)


def install(context, home):
    """The stage `build`, with this machine's Python and Rust. Returns its virtual environment."""
    source, venv = home / "src", home / "venv"
    source.mkdir()
    env = quick_build_environment(home)
    env |= {"UV_PROJECT_ENVIRONMENT": str(venv), "UV_PYTHON": sys.executable}
    for word, rest in instructions("build"):
        if word == "COPY" and not rest.startswith("--from"):
            *names, target = rest.split()
            for name in names:
                if (context / name).is_dir():
                    shutil.copytree(context / name, source / target, symlinks=True)
                else:
                    shutil.copy(context / name, source / target)
        elif word == "RUN" and rest.startswith("uv "):
            argv = [need_program("uv"), *rest.split()[1:]]
            result = subprocess.run(argv, cwd=source, env=env, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
    # Nothing may lead back to it, since the image has no source.
    shutil.rmtree(source)
    return venv


def stage(name, context, venv, home):
    image = Image()
    for word, rest in instructions(name):
        if word == "ENV":
            pairs = shlex.split(string.Template(rest).substitute(image.env))
            image.env |= dict(pair.split("=", 1) for pair in pairs)
        elif word == "RUN":
            for mode, folders in re.findall(r"install -d (?:-m (\d+) )?([^&]+)", rest):
                image.folders |= dict.fromkeys(folders.split(), int(mode or "755", 8))
        elif word == "COPY" and rest.startswith("--from=build "):
            # Its scripts and its Python name the places where they were made.
            image.files |= {rest.split()[-1]: venv, venv: venv, sys.base_prefix: sys.base_prefix}
        elif word == "COPY":
            mode, *names, folder = rest.split()
            for file in map(context.joinpath, names):
                copy = image.files[folder + file.name] = shutil.copy(file, home / file.name)
                copy.chmod(int(mode.removeprefix("--chmod="), 8))
        elif word == "ENTRYPOINT":
            image.entrypoint = json.loads(rest)
        elif word == "CMD":
            image.command = json.loads(rest)
        else:
            assert word == "USER", f"{word} isn't followed here"
    return image
