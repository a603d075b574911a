"""What each command would otherwise import for itself."""

import importlib
import pkgutil

from sqlalchemy.orm import configure_mappers

for name in ("pytest", "alembic.command", "alembic.config", "sqlalchemy.dialects.postgresql"):
    importlib.import_module(name)
for package in ("cli", "steps", "sites", "sources"):
    for module in pkgutil.iter_modules(importlib.import_module(f"shotrelay.{package}").__path__):
        importlib.import_module(f"shotrelay.{package}.{module.name}")
configure_mappers()
