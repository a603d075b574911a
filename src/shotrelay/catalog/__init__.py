"""All SQL. Each module's functions take a connection, so the caller draws the transaction."""

from shotrelay.catalog.database import Catalog

__all__ = ["Catalog"]
