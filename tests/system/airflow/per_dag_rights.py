"""An auth manager with rights for single DAGs, which Airflow's simple one lacks."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class PerDagRights(SimpleAuthManager):
    """`guest` has only the DAGs of the source `shared`, and `stranger` has none."""

    def is_authorized_dag(self, *, user, details=None, **rest):
        dag_id = details and details.id
        if user.username == "stranger":
            return False
        if user.username == "guest" and dag_id and not dag_id.startswith("shared_"):
            return False
        return super().is_authorized_dag(user=user, details=details, **rest)
