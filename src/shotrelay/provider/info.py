"""The provider's metadata. Every process of Airflow loads this, so it imports almost nothing."""

from typing import Any

_NAME = "shotrelay"
_OPERATORS = (
    *("approval", "audit", "backfill", "backup", "delivery"),
    *("drafts", "live", "monitoring", "planning", "upkeep"),
)


def get_provider_info() -> dict[str, Any]:
    def modules(package: str, *names: str) -> list[dict[str, Any]]:
        paths = [f"shotrelay.{package}.{name}" for name in names]
        return [{"integration-name": _NAME, "python-modules": paths}]

    return {
        "package-name": _NAME,
        "name": _NAME,
        "description": "Verified copies of fusion experiment archives at distant sites",
        "integrations": [{"integration-name": _NAME, "tags": ["software"]}],
        "operators": modules("operators", *_OPERATORS),
        "triggers": modules("operators", "drafts", "live", "triggers"),
        "bundles": modules("provider", "bundle"),
        "asset-uris": [
            {
                "schemes": ["shotrelay"],
                "handler": "shotrelay.provider.assets.check_uri",
                "factory": "shotrelay.provider.assets.delivered",
            }
        ],
        "plugins": [{"name": _NAME, "plugin-class": "shotrelay.plugins.plugin.ReplicationPlugin"}],
    }
