"""Turns Airflow connections into the credentials that the steps take."""

import threading

from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from shotrelay.codes import Code
from shotrelay.errors import ShotrelayError
from shotrelay.sites.credentials import AwsLogin, SshLogin


class AirflowConnections:
    def __init__(self) -> None:
        # Sites are opened in parallel, and a task has one channel to its supervisor.
        self._asking = threading.Lock()

    def ssh(self, conn_id: str) -> SshLogin:
        """Takes the SSH provider's extras, but not those that turn the host key check off."""
        with self._asking:
            connection = _get(conn_id)
            extra = connection.extra_dejson
        if not connection.host:
            raise ShotrelayError(
                f"the Airflow connection {conn_id} has no host: give it one", Code.CONFIGURATION
            )
        return SshLogin(
            host=connection.host,
            user=connection.login or None,
            port=connection.port,
            key_file=extra.get("key_file"),
            host_key=extra.get("host_key"),
            password=connection.password or None,
            private_key=extra.get("private_key"),
            passphrase=extra.get("private_key_passphrase") or connection.password or None,
        )

    def aws(self, conn_id: str) -> AwsLogin:
        from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

        with self._asking:
            # Without its connection, the hook would quietly use the worker's own credentials.
            _get(conn_id)
            hook = AwsBaseHook(aws_conn_id=conn_id, client_type="s3")
            session = hook.get_session(region_name=hook.region_name)
            endpoint = hook.conn_config.get_service_endpoint_url("s3")
            return AwsLogin(session, endpoint, hook.verify, getattr(hook.config, "proxies", None))


def _get(conn_id: str) -> Connection:
    try:
        connection: Connection = Connection.get(conn_id)
    except AirflowNotFoundException:
        raise ShotrelayError(
            f"there is no Airflow connection {conn_id}: add it under Admin > Connections",
            Code.CONFIGURATION,
        ) from None
    return connection
