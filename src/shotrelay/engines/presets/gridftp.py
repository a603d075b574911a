"""GridFTP, with a server that SSH starts for one transfer and that listens for no commands.

The data goes over parallel connections, always from the sender to the receiver. They are
authenticated by a certificate that the client makes for the occasion and hands over through SSH.
"""

import shlex
from urllib.parse import quote

from shotrelay.agent.node import Run
from shotrelay.engines.presets.invocation import STALL_SECONDS, Command, ImageCopy, KnownError
from shotrelay.engines.presets.login import login
from shotrelay.errors import TemporaryError

_SERVER = "globus-gridftp-server"
# What one connection carries over 400 ms with stock TCP buffers.
_CONNECTION_BPS = 50 * 10**6
_FEWEST_CONNECTIONS, _MOST_CONNECTIONS = 4, 128
# Both ends require a directory of certificate authorities, but need none. This one has none.
_NO_AUTHORITIES = "/"
# A server that loses its client may keep the port, so it is killed when its parent exits.
_WHILE_SSH_LASTS = (
    "(while grep -qx PPid:.$PPID /proc/$$/status; do sleep 1; done; kill -9 $$) >/dev/null 2>&1 & "
    'exec "$@"'
)
_PORT_TAKEN = "Address already in use"
# GridFTP can't bind its port while closed connections linger there, which lasts a minute.
# The wait is in the script so that it keeps the link's lock, and no other volume takes the port.
_ONCE_THE_PORT_IS_FREE = f"""\
tries=0
until said=$("$@" 2>&1); do
    status=$? tries=$((tries + 1))
    case $tries,$said in 25,*) ;; *'{_PORT_TAKEN}'*) sleep 3; continue ;; esac
    printf '%s\\n' "$said"
    cat ssh.log 2>/dev/null || :
    exit $status
done"""


def gridftp(copy: ImageCopy) -> Command:
    ends = copy.ends
    copy.need(ends.dialler, "globus-gass-copy-progs", "globus-url-copy")
    # Quoting also keeps wildcards from being expanded.
    source, target = (quote(path, errors="surrogateescape") for path in (copy.source, copy.target))
    if copy.is_local:
        return Command(["globus-url-copy", f"file://{source}", f"file://{target}"])

    ssh = login(copy)
    server = ["env", f"X509_CERT_DIR={_NO_AUTHORITIES}", *_server(copy, ssh.user)]
    env = {"X509_CERT_DIR": _NO_AUTHORITIES}
    site = ends.receiver.site
    ports = f"{site.port},{site.port}" if site.port else None
    remote = f"sshftp://{ssh.url_host}:{ssh.port}"
    if ends.receiver_dials:
        urls = [remote + source, f"file://{target}"]
        env["GLOBUS_HOSTNAME"] = _receiver_address(copy)
        env |= {"GLOBUS_TCP_PORT_RANGE": ports} if ports else {}
    else:
        urls = [f"file://{source}", remote + target]
        # By default, the server announces the address at which SSH reached it.
        server += ["-data-interface", site.address] if site.address else []
        server += ["-port-range", ports] if ports else []
    # The client puts these words after the host in OpenSSH's argv, where options still count.
    # It throws OpenSSH's complaints away, so they go to a file.
    there = shlex.join(["exec", "sh", "-c", _WHILE_SSH_LASTS, "sh", *server])
    env["GLOBUS_REMOTE_SSHFTP"] = " ".join([*ssh.options, "-E", "ssh.log", there])

    connections = min(
        max(ends.link.rate // _CONNECTION_BPS, _FEWEST_CONNECTIONS), _MOST_CONNECTIONS
    )
    argv = ["globus-url-copy", "-fast", "-parallel", str(connections), "-data-cred", "auto"]
    argv += ["-data-channel-private"] if ends.link.encrypt else []
    argv += ["-stall-timeout", str(STALL_SECONDS)]
    return Command(
        [*argv, *urls],
        env,
        ssh.files,
        ssh.script + _ONCE_THE_PORT_IS_FREE,
        known_errors=(*ssh.known_errors, *_known_errors(copy)),
    )


def _server(copy: ImageCopy, user: str) -> list[str]:
    program = copy.need(
        copy.ends.listener, "globus-gridftp-server-progs", _SERVER, f"/usr/sbin/{_SERVER}"
    )
    argv = [program, "-ssh", "-disable-usage-stats"]
    # The server treats the SSH user as anonymous, and needs extra flags if that user is root.
    return [*argv, "-allow-root", "-anonymous-user", user] if user == "root" else argv


def _receiver_address(copy: ImageCopy) -> str:
    sender, receiver = copy.ends.sender, copy.ends.receiver
    if receiver.ssh or receiver.site.address:
        return receiver.address
    # This machine has been given no address, but the sender knows where our login came from.
    seen = Run(sender.site.spool, ["printenv", "SSH_CLIENT"]).call(sender.agent, copy.cancel)
    return seen.output.partition(" ")[0] or receiver.address


def _known_errors(copy: ImageCopy) -> list[KnownError]:
    sender, receiver = copy.ends.sender.name, copy.ends.receiver.name
    return [
        KnownError(
            _PORT_TAKEN,
            f"make sure that no other link or program uses sites.{receiver}.port, "
            f"or remove that key",
            TemporaryError,
        ),
        KnownError(
            "not yet valid|not valid yet",
            f"set the clocks at {sender} and {receiver} to the same time",
            TemporaryError,
        ),
        KnownError(
            # A transfer that stalls is "aborted".
            "Unable to connect|Connection refused|timed out|No route|unreachable|was aborted",
            f"check that {sender} can reach sites.{receiver}.address and sites.{receiver}.port",
            TemporaryError,
        ),
        KnownError(
            "globus_url_parse",
            f"set sites.{copy.ends.listener.name}.address to an IPv4 address or a name with no _",
        ),
        KnownError(
            "Login incorrect|support the DCSC|SSH client script not installed",
            "install the Grid Community Toolkit's GridFTP at both ends, with its default settings",
        ),
    ]
