"""Registers the dashboard. Every task loads this module too, so it imports next to nothing."""

from typing import Any, ClassVar
from urllib.parse import quote

from airflow.plugins_manager import AirflowPlugin

from shotrelay.plugins import listener

_MOUNT = "shotrelay"
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" fill="{}" stroke="{}" '
    'stroke-width="2" stroke-linecap="round"><circle cx="5" cy="12" r="3"/>'
    '<circle cx="19" cy="5" r="3"/><circle cx="19" cy="19" r="3"/>'
    '<path d="M7.7 10.6l8.6-4.2M7.7 13.4l8.6 4.2"/></svg>'
)


class _Dashboard:
    """An ASGI app that loads the real one with the first request."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from shotrelay.plugins.app import app

        await app(scope, receive, send)


def _icon(fill: str, line: str) -> str:
    return f"data:image/svg+xml,{quote(_ICON.format(fill, line))}"


class ReplicationPlugin(AirflowPlugin):
    name = "shotrelay"
    listeners: ClassVar[list[Any]] = [listener]  # type: ignore[misc]
    fastapi_apps: ClassVar[list[Any]] = [  # type: ignore[misc]
        {"name": "shotrelay", "app": _Dashboard(), "url_prefix": f"/{_MOUNT}"}
    ]
    external_views: ClassVar[list[Any]] = [  # type: ignore[misc]
        {
            "name": "Replication",
            "url_route": "replication",
            # Relative to Airflow's base URL, whatever prefix that has.
            "href": f"{_MOUNT}/overview",
            "destination": "nav",
            "nav_top_level": True,
            # It has to show on the pale bar, and on the dark button of the open page.
            "icon": _icon("white", "#6f8db8"),
            "icon_dark_mode": _icon("none", "#d5dfec"),
        }
    ]
