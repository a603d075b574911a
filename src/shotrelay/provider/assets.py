"""The assets `shotrelay://<site>/<source>`."""

from urllib.parse import SplitResult

from airflow.sdk import Asset


def delivered(*, site: str, source: str) -> Asset:
    """Has an event for each volume of the source that is verified at the site."""
    return Asset(f"shotrelay://{site}/{source}")


def check_uri(uri: SplitResult) -> SplitResult:
    """A DAG that is scheduled on any other form would never run."""
    source = uri.path.removeprefix("/")
    if not (uri.netloc and source) or "/" in source or uri.query:
        raise ValueError(f"{uri.geturl()} gets no events: write shotrelay://<site>/<source>")
    return uri
