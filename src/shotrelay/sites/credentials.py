"""Credentials that come from outside the configuration file."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from shotrelay.config.fields import split_ssh
from shotrelay.errors import UsageError

if TYPE_CHECKING:
    import boto3


@dataclass(frozen=True)
class SshLogin:
    host: str
    user: str | None = None
    port: int | None = None
    key_file: str | None = None
    host_key: str | None = None
    """As in known_hosts, without the host: `ssh-ed25519 AAAA...`."""
    password: str | None = field(default=None, repr=False)
    private_key: str | None = field(default=None, repr=False)
    passphrase: str | None = field(default=None, repr=False)

    @classmethod
    def to(cls, target: str) -> "SshLogin":
        """For `[user@]host[:port]`."""
        user, host, port = split_ssh(target)
        return cls(host, user, port)


@dataclass(frozen=True)
class AwsLogin:
    session: "boto3.Session"
    endpoint_url: str | None = None
    verify: str | bool | None = None
    """As boto3 takes it: a file of CAs, or whether to check the server's certificate at all."""
    proxies: dict[str, str] | None = field(default=None, repr=False)


class Connections(Protocol):
    def ssh(self, conn_id: str) -> SshLogin: ...

    def aws(self, conn_id: str) -> AwsLogin: ...


class NoConnections:
    """For the command line, which has no Airflow connections."""

    def ssh(self, conn_id: str) -> SshLogin:
        raise _unseen(conn_id, "ssh")

    def aws(self, conn_id: str) -> AwsLogin:
        raise _unseen(conn_id, "aws_profile or store_profile")


def _unseen(conn_id: str, instead: str) -> UsageError:
    return UsageError(
        f"the command line can't see the Airflow connection {conn_id}: "
        f"run the DAG, or use {instead} instead"
    )
