"""Every way to a site, against a real OpenSSH server."""

import subprocess
from socket import SHUT_RDWR

import pytest

from shotrelay import programs
from shotrelay.cancel import Cancel
from shotrelay.config import Site
from shotrelay.embedded.process import Service, free_port
from shotrelay.errors import ShotrelayError, TemporaryError
from shotrelay.sites.credentials import SshLogin
from shotrelay.sites.remote import RemoteNode
from tests.support import sshd as ssh_server
from tests.support.needs import need_program
from tests.support.world import eventually, read


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "home/.ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def reach(sshd, login=None, **keys):
    """Log in, and have the agent answer."""
    keys = sshd.site() | {"spool": "/unused", "tools_dir": str(sshd.home / "tools")} | keys
    node = RemoteNode("far", Site(**keys), login)
    try:
        return node.agent.call("inspect", Cancel(), paths=["/"], programs=[])["paths"][0]["is_dir"]
    finally:
        node.close()


def test_the_programs_are_uploaded_once_to_any_path(sshd, tmp_path):
    tools = tmp_path / "it's $(touch x) a dir"
    site = Site(**sshd.site(), spool="/unused", tools_dir=str(tools))
    seen = []
    for _ in range(2):
        node = RemoteNode("far", site, None)
        assert subprocess.run([node.s5cmd(), "version"], capture_output=True).returncode == 0
        node.close()
        seen.append({path.name: path.stat().st_ino for path in tools.glob("*/*")})

    assert sorted(seen[0]) == ["s5cmd", "shotrelay-agent"]
    assert seen[0] == seen[1]


def test_an_installed_agent_is_used_as_it_is(sshd, tmp_path):
    assert reach(sshd, agent_path=str(programs.agent()), tools_dir=str(tmp_path / "tools"))
    assert not (tmp_path / "tools").exists()
    with pytest.raises(ShotrelayError, match="agent_path"):
        reach(sshd, agent_path="/no/such/agent")


def test_a_key_in_ssh_agent_logs_in(sshd, tmp_path_factory, monkeypatch):
    socket = tmp_path_factory.mktemp("agent") / "s"
    argv = [need_program("ssh-agent", "openssh-client"), "-D", "-a", str(socket)]
    with Service("ssh-agent", argv, socket.with_name("log")) as agent:
        agent.wait_until(socket.exists)
        monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
        with pytest.raises(ShotrelayError, match="refused the login"):
            reach(sshd, identity_file=None)
        subprocess.run(["ssh-add", "-q", sshd.key], check=True)

        assert reach(sshd, identity_file=None)


def test_the_users_ssh_config_leads_through_a_jump_host(world, sshd, home, tmp_path):
    with ssh_server.serve(tmp_path / "bastion") as bastion:
        (home / ".ssh/config").write_text("Include sites/*\nHost *\n  HostName 127.0.0.1\n")
        (home / ".ssh/sites").mkdir()
        (home / ".ssh/sites/rec").write_text(
            f"Host dtn\n  Port {sshd.port}\n  IdentityFile {sshd.key}\n  ProxyJump gate\n"
            f"Host gate\n  Port {bastion.port}\n  IdentityFile {bastion.key}\n"
        )
        known = home / ".ssh/known_hosts"
        known.write_text(sshd.known_hosts.read_text() + bastion.known_hosts.read_text())
        subprocess.run(["ssh-keygen", "-q", "-H", "-f", known], check=True, capture_output=True)
        world.site("here", store=False)
        world.site("rec", ssh="dtn", tools_dir=str(sshd.home / "tools"))
        world.link("here", "rec")
        world.directory("here", ["rec"], {"a": b"a"})

        world.run("sync")

        assert read(world.store("rec")) == {"a": b"a"}
        assert bastion.logins() == 1


def test_a_connections_own_key_and_host_key_log_in(sshd):
    login = SshLogin(
        "127.0.0.1", sshd.user, sshd.port, host_key=sshd.host_key, private_key=sshd.key.read_text()
    )

    assert reach(sshd, login, ssh=None, identity_file=None, known_hosts=None)


def test_the_host_is_asked_for_the_kind_of_key_that_is_known(sshd, tmp_path):
    ecdsa = (sshd.home / "host_ecdsa.pub").read_text()
    lines = (
        f"# a comment\n@cert-authority * {ecdsa}broken line here\n[127.0.0.*]:{sshd.port} {ecdsa}"
    )
    (tmp_path / "known").write_text(lines)

    assert reach(sshd, known_hosts=str(tmp_path / "known"))


@pytest.mark.parametrize("case", ["unknown", "differs", "revoked"])
def test_a_host_key_that_is_not_trusted_is_refused_for_good(sshd, tmp_path, case):
    other = ssh_server.keygen(tmp_path / "other")
    lines = {
        "unknown": "",
        "differs": f"[127.0.0.1]:{sshd.port} {other}\n",
        "revoked": f"{sshd.known_hosts.read_text()}@revoked * {sshd.host_key}\n",
    }
    (tmp_path / "known").write_text(lines[case])
    logins = sshd.logins()

    with pytest.raises(
        ShotrelayError, match="differs" if case == "differs" else "keyscan"
    ) as error:
        reach(sshd, known_hosts=str(tmp_path / "known"))

    assert not isinstance(error.value, TemporaryError)
    assert sshd.logins() == logins


@pytest.mark.parametrize("passphrase", ["", "locked"])
def test_a_key_that_cannot_log_in_is_no_passing_error(sshd, tmp_path, passphrase):
    ssh_server.keygen(tmp_path / "id", passphrase=passphrase)

    with pytest.raises(ShotrelayError, match=r"sites\.far\.identity_file") as error:
        reach(sshd, identity_file=str(tmp_path / "id"))

    assert not isinstance(error.value, TemporaryError)


def test_a_server_that_is_down_is_a_passing_error(sshd):
    with pytest.raises(TemporaryError, match="sshd runs"):
        reach(sshd, ssh=f"127.0.0.1:{free_port()}")


def test_a_talkative_login_shell_does_no_harm(tmp_path):
    chatter = 'ForceCommand printf Welcome; eval "$SSH_ORIGINAL_COMMAND"'
    with ssh_server.serve(tmp_path / "sshd", chatter) as talkative:
        assert reach(talkative, agent_path=str(programs.agent()))


def test_a_broken_connection_is_opened_again(world, sshd):
    world.site("rec", sshd=sshd)
    with world.context() as ctx:
        first = ctx.sites.open("rec")
        first._shell.transport.sock.shutdown(SHUT_RDWR)
        eventually(lambda: not first.agent.alive)
        with pytest.raises(TemporaryError):
            first.agent.call("inspect", Cancel(), paths=[], programs=[])

        assert ctx.sites.open("rec").agent.alive
