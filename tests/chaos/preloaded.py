"""What each command would otherwise import for itself."""

import importlib
import pkgutil

from sqlalchemy.orm import configure_mappers

for name in ("pytest", "alembic.command", "alembic.config", "sqlalchemy.dialects.postgresql"):
    importlib.import_module(name)
for name in ("cli", "admin", "steps", "sites", "sources"):
    package = importlib.import_module(f"shotrelay.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
configure_mappers()
