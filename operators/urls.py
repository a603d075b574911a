"""Where things are in Airflow's UI."""

from urllib.parse import quote

from airflow.sdk.configuration import conf


def base() -> str:
    """Airflow's address. Empty if `[api] base_url` is not set."""
    return str(conf.get("api", "base_url", fallback="")).rstrip("/")


def absolute(path: str) -> str | None:
    """The full address of a page, for use in a message. None if Airflow's address is unknown."""
    return base() + path if base() else None


def run_path(dag_id: str, run_id: str) -> str:
    return f"/dags/{dag_id}/runs/{quote(run_id)}"
