"""A lock in the catalog for a store in S3 that several nodes write to, since S3 has no locks."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from shotrelay.cancel import POLL_SECONDS, Chore, in_background, meanwhile
from shotrelay.catalog.sites import store_locks
from shotrelay.catalog.sites.store_locks import LockRequest
from shotrelay.codes import Code
from shotrelay.errors import CancelledError, ShotrelayError, TemporaryError
from shotrelay.steps.context import Context

_RENEW_SECONDS = 5
# Give up early enough that the agent has stopped before the lock expires.
_LONGEST_UNRENEWED = store_locks.TERM.total_seconds() / 3


@contextmanager
def store_locked(ctx: Context, site: str, subject: str) -> Iterator[Context]:
    """Holds the lock, if the site needs one. Losing the lock cancels the yielded context."""
    settings = ctx.config.sites[site]
    if not (settings.has_several and settings.store_in_s3):
        yield ctx
        return
    request = LockRequest(site, subject, secrets.token_hex(8))
    while not _take(ctx, request):
        ctx.cancel.sleep(POLL_SECONDS)
    has_stopped = False
    try:
        with meanwhile(ctx.cancel, _renewals(ctx, request)) as cancel:
            yield replace(ctx, cancel=cancel)
        has_stopped = True
    except ShotrelayError as error:
        # After these errors the agent may still be writing, so the lock is left to expire.
        has_stopped = not isinstance(error, TemporaryError | CancelledError)
        raise
    finally:
        if has_stopped:
            with suppress(TemporaryError), ctx.catalog.transaction() as db:
                store_locks.give_back(db, request)


def _take(ctx: Context, request: LockRequest) -> bool:
    with ctx.catalog.transaction() as db:
        return store_locks.take(db, request)


def _renewals(ctx: Context, request: LockRequest) -> Chore:
    renewed = time.monotonic()
    while True:
        yield _RENEW_SECONDS
        asked = time.monotonic()
        # In the background, since a call to an unreachable catalog hangs instead of failing.
        renewal = in_background(lambda: _take(ctx, request))
        with suppress(ShotrelayError, TimeoutError):
            if renewal.result(_RENEW_SECONDS):
                renewed = asked
        if time.monotonic() - renewed > _LONGEST_UNRENEWED:
            reason = (
                f"{request.site}: the store lock was lost, because it could not be renewed in the "
                "catalog: check the connection to PostgreSQL"
            )
            raise TemporaryError(reason, Code.CATALOG)
