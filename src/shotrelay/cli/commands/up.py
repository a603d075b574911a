"""`shotrelay up` and `shotrelay demo`."""

import contextlib
import shlex
import sys
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

from shotrelay import text
from shotrelay.cli import output
from shotrelay.cli.commands.status import status
from shotrelay.config import load
from shotrelay.embedded import airflow, synthetic
from shotrelay.embedded import demo as setup
from shotrelay.embedded.catalog import open_catalog
from shotrelay.errors import ShotrelayError

_TICK_SECONDS = 3


def up(path: Path, port: int | None) -> None:
    config = load(path)
    output.say("Starting Airflow (about a minute the first time)")
    with open_catalog(config), airflow.run(path, port) as running:
        _show_login(running)
        _stay(running)


def demo(stay: bool) -> None:
    with setup.run(output.show) as demo:
        config = load(demo.config_path)
        pulses = (synthetic.write_pulse(demo.entries, n) for n in count(setup.FIRST_PULSE))
        output.show(
            f"Wrote the synthetic pulse {next(pulses)}, which {setup.LIVE_SOURCE}_live delivers"
        )
        output.show(f"Running {setup.SOURCE}_sync through the scheduler")
        demo.run_sync(lambda line: output.show(f"  {line}", style="dim"))
        for name, site in config.sites.items():
            if site.store:
                files = text.count(demo.compare(Path(site.store)), "file")
                output.show(f"All {files} at {name} equal the source's, byte for byte", "green")
        output.show()
        if not status(config, None, as_json=False):
            raise ShotrelayError("the demo failed: some copies aren't verified, as shown above")
        output.show()
        _show_login(demo.airflow)
        if stay:
            command = shlex.join([sys.argv[0], "--config", str(demo.config_path)])
            output.show(f"Try also: {command} locate lhd --shot 948600")
            output.show("A new synthetic pulse follows every minute.")
            _stay(demo.airflow, each_minute=lambda: next(pulses))
        else:
            output.show("Stopping. On a terminal, and without --exit, the demo stays up.")


def _show_login(running: airflow.Airflow) -> None:
    output.show(f"Airflow's UI: {running.url}", style="bold")
    output.show(f"Login: {airflow.USER}  Password: {running.password}", style="bold")


def _stay(running: airflow.Airflow, each_minute: Callable[[], object] = lambda: None) -> None:
    output.say("Ctrl-C stops everything.")
    with contextlib.suppress(KeyboardInterrupt):
        for tick in count(1):
            time.sleep(_TICK_SECONDS)
            if tick * _TICK_SECONDS % 60 == 0:
                each_minute()
            for name in running.revive():
                output.say(f"Airflow's {name} had stopped, and was started again", "yellow")
    output.say("Stopping")
