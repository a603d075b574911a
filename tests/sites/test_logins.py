"""Logins as sites have them: odd configurations, shells and homes, and `ssh_command`."""

import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from shotrelay.agent.node import Run
from shotrelay.cancel import Cancel
from shotrelay.codes import Code
from shotrelay.config import Site
from shotrelay.embedded.process import Service, free_port, listens
from shotrelay.errors import ShotrelayError, TemporaryError
from shotrelay.sites import ssh_config
from shotrelay.sites.credentials import SshLogin
from shotrelay.sites.remote import RemoteNode
from tests.support import sshd as ssh_server
from tests.support.needs import need_program, need_root
from tests.support.world import read

FILES = {"a": b"a"}


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    (tmp_path / "home/.ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home/.ssh/config"


def far_site(world, **keys):
    world.site("here", store=False)
    site = world.site("rec", **keys)
    world.link("here", "rec")
    world.directory("here", ["rec"], FILES)
    return site


def copies(world):
    world.run("sync")
    return read(world.store("rec")) == FILES


def failure(world):
    with world.context() as ctx, pytest.raises(ShotrelayError) as error:
        ctx.sites.open("rec")
    return error.value


@contextmanager
def logging_in_to(home, shell="sh", **options):
    """A server whose account has this home and this login shell."""
    login = f'ForceCommand cd "$HOME" && exec {shell} -c "$SSH_ORIGINAL_COMMAND"'
    with ssh_server.serve(home, login, **options) as server:
        yield server


def test_the_configuration_is_read_as_openssh_reads_it(world, sshd, config, tmp_path):
    with ssh_server.serve(tmp_path / "gate") as gate:
        (keys := tmp_path / "my keys").mkdir()
        (keys / "dtn").symlink_to(sshd.key)
        config.write_text(
            f"Host dtn\n Port {sshd.port} # note\n ProxyJump ssh://gate:{gate.port}\n"
            f' IdentityFile "{keys}/%n"\n'
            f"Match originalhost gate exec true\n IdentityFile={gate.key}\n"
            f"Host *\n HostName 127.0.0.1\n"
            f"Match final all\n UserKnownHostsFile {sshd.known_hosts} {gate.known_hosts}\n"
        )
        far_site(world, ssh="dtn", tools_dir=str(sshd.home / "tools"))

        assert copies(world) and gate.logins() == 1


def test_a_proxy_command_runs_in_a_shell_with_its_tokens(config):
    config.write_text("Host dtn\n User me\n Port 7\n ProxyCommand nc %h %p 2>/tmp/%r-100%%\n")

    host = ssh_config.look_up("rec", Site(spool="/s", ssh="dtn"), SshLogin.to("dtn"))

    assert host.proxy_command == "nc dtn 7 2>/tmp/me-100%"


def test_a_configuration_that_openssh_refuses_gets_its_message(world, config):
    config.write_text("Hots dtn\n")
    far_site(world, ssh="127.0.0.1:1")

    assert "line 1: Bad configuration option: hots" in str(failure(world))


@pytest.mark.parametrize("ssh_command", [{}, {"ssh_command": ["ssh"]}])
@pytest.mark.parametrize("shell", ["bash", pytest.param("tcsh", marks=pytest.mark.slow)])
def test_any_login_shell_may_print(world, s3, tmp_path, shell, ssh_command):
    with logging_in_to(tmp_path / "sshd", need_program(shell)) as sshd:
        chatter = 'echo Welcome; echo -n "no newline"; ls /none; touch greeted\n'
        (sshd.home / ".cshrc").write_text(chatter)
        (sshd.home / ".bashrc").write_text(f"{chatter}read -t 0.1 choice\n")
        tools = tmp_path / "it's a!b $x `y` {z} 核"
        world.site("rec", sshd=sshd, tools_dir=str(tools), **ssh_command)
        world.bucket(s3, "rec", ["rec"], FILES)

        assert copies(world)

    assert (sshd.home / "greeted").exists()
    assert sorted(path.name for path in tools.glob("*/*")) == ["s5cmd", "shotrelay-agent"]


@pytest.mark.slow
@pytest.mark.parametrize("options", ["noexec", "ro", "size=1m"])
def test_programs_go_to_the_spool_if_the_home_cannot_have_them(world, s3, tmp_path, options):
    need_root()
    cache = tmp_path / "sshd/.cache"
    cache.mkdir(parents=True)
    mount = f'mount -t tmpfs -o {options} tmpfs {shlex.quote(str(cache))} && exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    with logging_in_to(tmp_path / "sshd", wrapper=wrapper) as sshd:
        site = world.site("rec", sshd=sshd, tools_dir="~/.cache/tools")
        world.bucket(s3, "rec", ["rec"], FILES)
        assert "set sites.rec.tools_dir" in str(failure(world))
        del site["tools_dir"]

        assert copies(world)

    assert len(list(world.spool("rec").glob(".tools/*/*"))) == 2
    assert world.spool("rec").stat().st_mode & 0o777 == 0o700


def test_nodes_that_share_a_home_never_replace_a_running_agent(tmp_path):
    with logging_in_to(tmp_path / "sshd") as sshd, ThreadPoolExecutor() as pool:
        site = Site(**sshd.site(), spool=str(tmp_path / "spool"))
        nodes = list(pool.map(lambda _: RemoteNode("far", site, None), range(4)))
        whose = ["sh", "-c", "readlink /proc/$PPID/exe"]
        running = {Run(site.spool, whose).call(node.agent, Cancel()).output for node in nodes}
        for node in nodes:
            node.close()

    (agent,) = sshd.home.glob(".cache/shotrelay/*/*")
    assert {os.stat(path.strip()).st_ino for path in running} == {agent.stat().st_ino}


def test_a_damaged_agent_is_uploaded_again(world, sshd, tmp_path):
    far_site(world, sshd=sshd, tools_dir=str(tmp_path / "tools"))
    world.run("doctor")
    (agent,) = tmp_path.glob("tools/*/*")
    agent.unlink()
    agent.touch(0o700)

    assert copies(world)


@pytest.mark.parametrize("over_ssh", [False, True])
def test_the_environment_reaches_the_tools_but_no_command_line(world, sshd, over_ssh):
    value = "http://me:p@$$ 'word'\n@127.0.0.1:1"
    world.site("rec", sshd=sshd if over_ssh else None, environment={"HTTPS_PROXY": value})
    with world.context() as ctx:
        node = ctx.sites.open("rec")
        script = 'printf %s "$HTTPS_PROXY"; cat /proc/$PPID/cmdline'
        shown = Run(node.site.spool, ["sh", "-c", script]).call(node.agent, Cancel()).output

    assert shown.startswith(value) and shown.count("word") == 1


def test_ssh_command_logs_in_with_certificates(world, tmp_path):
    home, ca = tmp_path / "sshd", tmp_path / "ca"
    authority = ssh_server.keygen(ca)
    settings = (f"TrustedUserCAKeys {ca}.pub", "AuthorizedKeysFile none")
    with ssh_server.serve(home, *settings, certify=ca) as sshd:
        sshd.known_hosts.write_text(f"@cert-authority * {authority}\n")
        site = far_site(world, sshd=sshd)
        assert "ssh_command" in str(failure(world))
        site["ssh_command"] = "ssh -oLogLevel=ERROR"
        assert failure(world).code == Code.SSH_REFUSED
        subprocess.run(["ssh-keygen", "-qs", ca, "-I", "me", "-n", sshd.user, sshd.key], check=True)

        assert copies(world)


def test_ssh_command_uses_a_connection_that_a_person_has_opened(
    world, sshd, config, tmp_path_factory
):
    """That is how one-time passwords work. Here only the person has the key."""
    socket = tmp_path_factory.mktemp("master") / "s"
    config.write_text(
        f"Host dtn\n HostName 127.0.0.1\n Port {sshd.port}\n ControlMaster auto\n"
        f" ControlPath {socket}\n UserKnownHostsFile {sshd.known_hosts}\n"
    )
    far_site(world, ssh="dtn", ssh_command=["ssh"], tools_dir=str(sshd.home / "tools"))
    assert "open the shared connection" in str(failure(world))
    argv = ["ssh", "-F", str(config), "-i", str(sshd.key), "-MN", "dtn"]
    with Service("ssh", argv, socket.with_name("log")) as master:
        master.wait_until(socket.exists)
        logins = sshd.logins()

        assert copies(world) and sshd.logins() == logins


@pytest.mark.slow
def test_ssh_command_logs_in_with_kerberos(world, tmp_path, monkeypatch):
    port, home = free_port(), tmp_path / "kdc"
    home.mkdir()
    (home / "conf").write_text(
        "[libdefaults]\ndefault_realm = TEST\ndns_lookup_kdc = false\nrdns = false\n"
        'dns_canonicalize_hostname = false\nqualify_shortname = ""\n'
        f"[realms]\nTEST = {{\nkdc = 127.0.0.1:{port}\nkdc_listen = 127.0.0.1:{port}\n"
        f"kdc_tcp_listen = 127.0.0.1:{port}\ndatabase_name = {home}/db\n"
        f"key_stash_file = {home}/stash\n}}\n"
    )
    files = {"_CONFIG": "conf", "_KDC_PROFILE": "conf", "_KTNAME": "keytab", "CCNAME": "tickets"}
    for variable, name in files.items():
        monkeypatch.setenv(f"KRB5{variable}", str(home / name))
    monkeypatch.setenv("KRB5RCACHETYPE", "none")

    def run(program, *words):
        subprocess.run(
            [need_program(program, "krb5-admin-server"), *words], check=True, capture_output=True
        )

    run("kdb5_util", "create", "-s", "-P", "master")
    user = ssh_server.Sshd.user
    for name in (user, "host/localhost"):
        run("kadmin.local", "addprinc", "-randkey", name)
        run("kadmin.local", "ktadd", name)
    settings = (
        "GSSAPIAuthentication yes",
        "GSSAPIStrictAcceptorCheck no",
        "PubkeyAuthentication no",
    )
    with (
        Service("the KDC", [need_program("krb5kdc", "krb5-kdc"), "-n"], home / "log") as kdc,
        ssh_server.serve(tmp_path / "sshd", *settings) as sshd,
    ):
        kdc.wait_until(lambda: listens(port))
        ssh = ["ssh", "-oGSSAPIAuthentication=yes", "-oGSSAPIServerIdentity=localhost"]
        far_site(world, sshd=sshd, ssh_command=ssh)
        assert "renew the Kerberos ticket" in str(failure(world))
        run("kinit", "-k", user)

        assert copies(world)
        assert "Accepted gssapi" in Path(sshd.home, "log").read_text()


def test_ssh_command_tries_no_password(world, tmp_path):
    settings = ("PasswordAuthentication yes", "PubkeyAuthentication no", "LogLevel VERBOSE")
    with ssh_server.serve(tmp_path / "sshd", *settings) as sshd:
        far_site(world, sshd=sshd, ssh_command=["ssh"])

        assert failure(world).code == Code.SSH_REFUSED

    assert "Failed password" not in (sshd.home / "log").read_text()


def test_ssh_command_tells_its_failures_apart(world, sshd, config):
    config.write_text("StrictHostKeyChecking no\n")
    site = far_site(world, sshd=sshd, ssh_command=["ssh"], known_hosts=str(config) + "-hosts")
    del site["ssh_config"]
    assert failure(world).code == Code.HOST_KEY
    site["ssh"] = f"127.0.0.1:{free_port()}"
    assert isinstance(failure(world), TemporaryError)
    site["ssh_command"] = ["no-such-ssh"]
    assert "check sites.rec.ssh_command" in str(failure(world))


@pytest.mark.slow
def test_rsync_follows_a_site_with_ssh_command(world, sshd):
    need_program("rsync")
    far_site(world, sshd=sshd, ssh_command=["ssh"])
    world.settings["links"][0]["engine"] = "rsync"

    assert copies(world)
