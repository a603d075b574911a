"""Run as a program, since it imports Airflow: fails tasks, and prints what notifiers were given."""

import json
import logging
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

from airflow.sdk import BaseNotifier
from airflow.sdk._shared.secrets_masker import mask_secret

from shotrelay.errors import ShotrelayError
from shotrelay.operators import failures
from tests import CHECKOUT

heard = []


class Chat(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, *, channel, text="nothing"):
        super().__init__()
        self.channel, self.text = channel, text

    def notify(self, context):
        heard.append([self.channel, self.text])


class Slack(Chat):
    __module__ = "providers.slack.notifications"

    def __init__(self, **kwargs):
        super().__init__(channel="slack", **kwargs)


class Awaited(BaseNotifier):
    async def async_notify(self, context):
        heard.append(["awaited", context["shotrelay"].subject])


class Broken(BaseNotifier):
    def notify(self, context):
        raise OSError("no route\nto hunter2-secret")


class Silent(BaseNotifier):
    def notify(self, context):
        threading.Event().wait()


def fail(config, dag_id, error, replica=None):
    """What was sent and what was logged. With no error, it is the run that fails."""
    heard.clear()
    logged = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: logged.append(record.getMessage())
    failures.log.handlers, failures.log.propagate = [handler], False
    ti = SimpleNamespace(dag_id=dag_id, task_id="transfer", run_id="a run")
    task = SimpleNamespace(config=config)
    context = {"ti": ti, "task": task, "dag": ti, "run_id": ti.run_id}
    context["dag_run"] = SimpleNamespace(conf={"replica": replica})
    if error:
        failures.notify_failure(context | {"exception": ShotrelayError(error)})
    else:
        failures.notify_failed_run(context)
    return {"heard": sorted(heard), "logged": logged}


def dags():
    from airflow.dag_processing.dagbag import DagBag

    bag = DagBag(CHECKOUT / "dags")
    assert not bag.import_errors, bag.import_errors
    return {
        dag.dag_id: {
            "doc": dag.doc_md,
            "tags": sorted(dag.tags),
            "backed_up": failures.notify_failed_run == dag.on_failure_callback,
            "unheard": [
                task.task_id
                for task in dag.tasks
                if failures.notify_failure not in task.on_failure_callback
            ],
        }
        for dag in bag.dags.values()
    }


if __name__ == "__main__":
    mask_secret("hunter2-secret")
    failures._SENDING_SECONDS, failures._CATALOG_SECONDS = 1, 60
    asked = json.loads(sys.argv[1])
    answer = {name: [fail(*one) for one in tasks] for name, tasks in asked.items()}
    Path(sys.argv[2]).write_text(json.dumps(answer | {"dags": dags()}))
