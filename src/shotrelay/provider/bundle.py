"""The DAG bundle that a site adds to `[dag_processor] dag_bundle_config_list`."""

import logging
import os
from importlib.resources import files
from typing import Any

from airflow.dag_processing.bundles.local import LocalDagBundle

from shotrelay.config.model import LIVE_POOL

_LIVE_SLOTS = 16
log = logging.getLogger("shotrelay")


class ShotrelayBundle(LocalDagBundle):
    """The DAGs of the installed shotrelay, wherever each machine has it."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(path=os.path.realpath(str(files("shotrelay.dags"))), **kwargs)

    def refresh(self) -> None:
        """Makes the live pool, since Airflow never starts a task whose pool is missing.

        Only the DAG processor calls this. Workers, which have no database, only load the class.
        """
        from airflow.models.pool import Pool
        from sqlalchemy.exc import SQLAlchemyError

        try:
            if Pool.get_pool(LIVE_POOL) is None:
                Pool.create_or_update_pool(LIVE_POOL, _LIVE_SLOTS, "Live shots", False)
        except SQLAlchemyError as error:
            # An error would keep the DAGs from being parsed.
            log.warning("Couldn't make the pool %s, and will try again: %s", LIVE_POOL, error)
