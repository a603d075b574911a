"""`shotrelay init`."""

from importlib.resources import files
from pathlib import Path

from shotrelay.cli import output
from shotrelay.errors import UsageError


def init(path: Path) -> None:
    template = (files("shotrelay.config") / "template.toml").read_text()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x") as file:
            file.write(template)
    except FileExistsError:
        raise UsageError(f"{path} exists: edit it, or name a new file with --config") from None
    except OSError as error:
        raise UsageError(
            f"can't write {path}: {error.strerror}: name another file with --config"
        ) from None
    output.show(f"Wrote {path}")
    output.show("Nothing is copied until you set replicate_to and campaigns in it. Then run")
    output.show("`shotrelay doctor` to check it, and `shotrelay sync` or `shotrelay up`.")
