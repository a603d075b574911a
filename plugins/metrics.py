"""The route that Prometheus scrapes."""

import logging

from fastapi import APIRouter, Response
from prometheus_client import generate_latest

from shotrelay.errors import ShotrelayError
from shotrelay.monitoring.metrics import Metrics, read
from shotrelay.plugins.access import Someone, visit

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

router = APIRouter()
log = logging.getLogger(__name__)


@router.get("/metrics")
def metrics(who: Someone) -> Response:
    try:
        with visit(who) as seen:
            found = read(seen.db, seen.sources)
    except ShotrelayError as error:
        # A failed scrape would look like a failure of Airflow or of the login.
        log.warning("No metrics: %s", error)
        found = Metrics()
        found.add({}, catalog_up=False)
    return Response(generate_latest(found), media_type=_MEDIA_TYPE)
