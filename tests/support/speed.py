"""Thousands of commands run in one process, and share the work of starting up."""

import functools
import gc
from contextlib import contextmanager
from unittest import mock

import sqlalchemy as sa
import typer.main


class _CompiledSql(dict):
    """SQLAlchemy's keys begin with the engine's dialect, and each command makes a new engine."""

    def get(self, key):
        return super().get(key[1:])

    def __setitem__(self, key, compiled):
        super().__setitem__(key[1:], compiled)


@contextmanager
def quick_commands():
    options, thresholds = {"compiled_cache": _CompiledSql()}, gc.get_threshold()
    create_engine = functools.partial(sa.create_engine, execution_options=options)
    # The collector would walk all that is imported, again and again.
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        with (
            mock.patch.object(sa, "create_engine", create_engine),
            mock.patch.object(typer.main, "get_command", functools.cache(typer.main.get_command)),
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)
