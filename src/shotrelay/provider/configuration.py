"""The configuration as Airflow's services find it, and whether their executor can run it."""

import os
import re
import socket
from pathlib import Path

from airflow.configuration import AIRFLOW_HOME
from airflow.sdk.configuration import conf

from shotrelay import config
from shotrelay.config import Config
from shotrelay.errors import UsageError
from shotrelay.text import printable

_REDELIVERING = ("redis://", "rediss://", "sentinel://", "sqs://")


def find(given: str | None = None) -> Path:
    """Looks where the command line looks, and then in Airflow's home."""
    path = config.find(given)
    if given or os.environ.get("SHOTRELAY_CONFIG") or os.path.exists(path):
        return path
    return Path(AIRFLOW_HOME, path.name).absolute()


def load(given: str | None = None, executor: str | None = None) -> Config:
    """`executor` is a task's own. Deliveries run on the default one."""
    path = find(given)
    if not os.path.exists(path):
        raise UsageError(
            printable(
                f"{path} doesn't exist on {socket.gethostname()}: put the configuration there, "
                "or set SHOTRELAY_CONFIG for Airflow's services"
            )
        )
    loaded = config.load(path)
    for name in (_default_executor(), executor):
        if (
            name
            and not name.endswith("LocalExecutor")
            and (why := _needs_one_machine(loaded, name))
        ):
            raise UsageError(printable(f"{path}: {why}"))
    return loaded


def celery_redelivers(executor: str | None = None) -> bool:
    """Whether the broker delivers a running task again, which makes Airflow fail the task."""
    return (
        "Celery" in (executor or _default_executor())
        and str(conf.get("celery", "broker_url", fallback="redis://")).startswith(_REDELIVERING)
        and conf.getboolean("celery", "task_acks_late", fallback=True)
    )


def _default_executor() -> str:
    return re.split("[,;]", str(conf.get("core", "executor")))[0].strip(" =")


def _needs_one_machine(loaded: Config, executor: str) -> str | None:
    """The reason why the configuration works on only one machine, if there is one."""
    if not loaded.catalog:
        return (
            f"catalog: with {executor} each worker would start its own embedded catalog: "
            "set catalog or SHOTRELAY_CATALOG to a PostgreSQL URL"
        )
    for name, site in loaded.sites.items():
        if site.is_local:
            return (
                f"sites.{name}: with {executor} this site would be whichever worker runs a task: "
                "set its ssh or ssh_conn_id"
            )
    return None
