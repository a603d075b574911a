"""`shotrelay doctor`."""

from dataclasses import asdict

from shotrelay import text
from shotrelay.admin import doctor as checks
from shotrelay.cli import output
from shotrelay.config import Config

_STYLES = {"ok": "green", "skipped": "yellow", "failed": "bold red"}


def doctor(config: Config, as_json: bool) -> bool:
    findings = []
    for finding in checks.examine(config):
        findings.append(finding)
        if not as_json:
            line = f"{finding.status:<8}{finding.subject}: {finding.detail}"
            output.show(line, _STYLES[finding.status] if finding.status != "ok" else None)
    ports = checks.ports(config)
    failed = sum(finding.status == "failed" for finding in findings)
    if as_json:
        output.show_json(
            {
                "ok": not failed,
                "checks": [asdict(finding) for finding in findings],
                "ports": [
                    {"site": p.site, "port": p.port, "from": p.dialler, "use": p.use}
                    | ({"node": p.node} if p.node else {})
                    for p in ports
                ],
            }
        )
        return not failed
    output.show()
    output.show(
        "Open these ports in the firewalls:" if ports else "No firewall needs a port opened."
    )
    for port in ports:
        number = f"TCP {port.port}" if port.port else "any port"
        where = f"{port.site} ({port.node})" if port.node else port.site
        output.show(f"  at {where}, {number} from {port.dialler}: {port.use}")
    output.show(f"{text.count(failed, 'check')} failed." if failed else "No check failed.", "bold")
    return not failed
