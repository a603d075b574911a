"""Where things are in Airflow's UI."""

from urllib.parse import quote

from airflow.sdk.configuration import conf


def base() -> str:
    """Empty where Airflow doesn't know its own address."""
    return str(conf.get("api", "base_url", fallback="")).rstrip("/")


def absolute(path: str) -> str | None:
    """For a message, in which a path alone would lead nowhere."""
    return base() + path if base() else None


def run_path(dag_id: str, run_id: str) -> str:
    return f"/dags/{dag_id}/runs/{quote(run_id)}"
