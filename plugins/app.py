"""The dashboard's routes. Each needs Airflow's login."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from shotrelay import text
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.plugins import access, actions, downloads, metrics, pages, work_pages

_STATIC = StaticFiles(directory=Path(__file__).with_name("static"))
_HEADERS = {
    # Should a key ever get past the escaping, it could neither run nor call anywhere.
    "Content-Security-Policy": (
        "default-src 'self'; style-src-attr 'unsafe-inline'; img-src 'self' data:; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}

app = FastAPI(openapi_url=None)
_behind_login = APIRouter(dependencies=[Depends(access.visitor)])


@_behind_login.get("/static/{path:path}")
async def static(path: str, request: Request) -> Response:
    return await _STATIC.get_response(path, request.scope)


for _module in (actions, downloads, metrics, pages, work_pages):
    _behind_login.include_router(_module.router)
app.include_router(_behind_login)


@app.middleware("http")
async def _protect(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await answer(request)
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


@app.exception_handler(ShotrelayError)
def _explain(_: Request, error: ShotrelayError) -> Response:
    return JSONResponse(
        {"detail": text.without_commands(str(error))}, 400 if isinstance(error, UsageError) else 503
    )


@app.exception_handler(RequestValidationError)
def _explain_input(_: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    return JSONResponse({"detail": f"{first['loc'][-1]}: {first['msg']}"}, 400)
