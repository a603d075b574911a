"""All SQL. Each module's functions take a connection, so the caller draws the transaction."""

from sqlalchemy import Connection

from shotrelay.catalog.database import Catalog

__all__ = ["Catalog", "Connection"]
