"""Messages and metrics on a real scheduler and API server."""

import email
import email.policy
import socketserver
import threading

import httpx
import pytest

from shotrelay.embedded.airflow import USER
from tests.support.deployment import ENDED
from tests.support.world import eventually

pytestmark = pytest.mark.slow

ODD = "{{ 7*7 }}<b>"


def configure(world, s3):
    world.directory("tokyo", ["rec"], name="absent", schedule="manual", url=str(world.root / ODD))
    smtp = {"to": "to@shotrelay.invalid", "from_email": "from@shotrelay.invalid"}
    world.settings["notify"] = {
        "schedule": "manual",
        "to": [
            {"notifier": "no.such.Notifier", "on": "failure"},
            {
                "notifier": "airflow.providers.smtp.notifications.smtp.SmtpNotifier",
                "arguments": smtp | {"smtp_conn_id": "mail"},
            },
        ],
    }


class Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                data = b"".join(iter(self.rfile.readline, b".\r\n"))
                mail = email.message_from_bytes(data, policy=email.policy.default)
                self.server.mails.append((mail["Subject"], mail.get_body().get_content()))
            self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")


@pytest.fixture
def mails(deployment):
    """The bodies of those whose subject has some words."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Smtp) as server:
        server.mails = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host, port = server.server_address
        connection = {"connection_id": "mail", "conn_type": "smtp", "host": host, "port": port}
        connection["extra"] = '{"disable_ssl": true, "disable_tls": true}'
        deployment.airflow.api("POST", "/connections", json=connection)
        yield lambda words: [body for subject, body in server.mails if words in subject]
        deployment.airflow.api("DELETE", "/connections/mail")
        server.shutdown()


def run_of(deployment, dag):
    eventually(lambda: deployment.airflow.knows({dag}), every=1)
    run = deployment.trigger(dag)
    eventually(lambda: deployment.runs(dag)[run] in ENDED, seconds=200, every=0.5)
    return run


def test_failures_and_the_summary_arrive_by_mail_despite_a_wrong_notifier(deployment, mails):
    first, second = (run_of(deployment, "absent_sync") for _ in range(2))
    eventually(lambda: "No message is sent" in deployment.log("absent_sync", second, "scan"))

    (body,) = eventually(lambda: mails("scan failed in absent_sync"))
    assert "{{ 7*7 }}&lt;b&gt;" in body
    assert f"{deployment.airflow.url}/dags/absent_sync/runs/" in body
    wrong = "notify.to[0] (no.such.Notifier): it can't be imported"
    eventually(lambda: wrong in deployment.log("absent_sync", first, "scan"))

    run_of(deployment, "shotrelay_summary")

    (summary,) = mails("to look at")
    assert "{{ 7*7 }}&lt;b&gt;" in summary
    assert "absent_sync.scan failed 1 more time" in summary
    assert mails("a run of absent_sync") == []
    (complaint,) = eventually(lambda: mails("summary failed in shotrelay_summary"))
    assert "no.such.Notifier" in complaint


def test_a_token_scrapes_what_the_survey_measured(deployment):
    run = run_of(deployment, "shotrelay_monitor")
    assert deployment.runs("shotrelay_monitor")[run] == "success"

    with httpx.Client(base_url=deployment.airflow.url, trust_env=False, timeout=60) as client:
        assert client.get("/shotrelay/metrics").status_code == 401
        login = {"username": USER, "password": deployment.airflow.password}
        token = client.post("/auth/token", json=login).json()["access_token"]
        page = client.get("/shotrelay/metrics", headers={"Authorization": f"Bearer {token}"})

    assert page.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert "shotrelay_catalog_up 1.0" in page.text
    assert 'shotrelay_site_fault{site="rec"} 0.0' in page.text
    assert 'shotrelay_spool_free_bytes{site="rec"}' in page.text
