"""All SQL. Each module's functions take a connection, so the caller decides on the transaction."""

from sqlalchemy import ColumnElement, Connection

from shotrelay.catalog.database import Catalog

__all__ = ["Catalog", "Connection", "Filter"]

Filter = ColumnElement[bool]
"""A condition that one of the catalog's functions builds, for passing to another."""
