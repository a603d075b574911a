"""A running Airflow, driven through its API."""

import itertools
import json
from dataclasses import dataclass
from types import SimpleNamespace

from shotrelay.embedded import airflow as embedded
from tests.support.world import World, eventually

ENDED = ("success", "failed")


@dataclass
class Deployment:
    world: World
    airflow: embedded.Airflow
    s3: SimpleNamespace

    def trigger(self, dag, **conf):
        body = {"logical_date": None, "conf": conf}
        return self.airflow.api("POST", f"/dags/{dag}/dagRuns", json=body)["dag_run_id"]

    def runs(self, dag):
        found = self.airflow.every(f"/dags/{dag}/dagRuns", "dag_runs", order_by="id")
        return {run["dag_run_id"]: run["state"] for run in found}

    def tasks(self, dag, run):
        path = f"/dags/{dag}/dagRuns/{run}/taskInstances"
        found = self.airflow.every(path, "task_instances", order_by="id")
        return {task["task_id"]: task for task in found}

    def states(self, dag, run):
        return {name: task["state"] for name, task in self.tasks(dag, run).items()}

    def log(self, dag, run, task):
        home = self.airflow.home / f"logs/dag_id={dag}/run_id={run}/task_id={task}"
        lines = [
            line for log in sorted(home.glob("*.log")) for line in log.read_text().splitlines()
        ]
        return "\n".join(json.loads(line)["event"] for line in lines)

    def answer(self, dag, run, task, option):
        """Returns the question. Airflow may retry a task answered at once, so it takes its time."""
        instance = f"/dags/{dag}/dagRuns/{run}/taskInstances/{task}"
        path, questions, looks = f"{instance}/-1/hitlDetails", [], itertools.count()

        def settled():
            state = self.airflow.api("GET", instance)["state"]
            if state == "awaiting_input" and next(looks) >= 5:
                question = self.airflow.api("GET", path)
                if not question["response_received"]:
                    questions.append(question["body"])
                    reply = {"chosen_options": [option], "params_input": {}}
                    self.airflow.api("PATCH", path, json=reply)
            return state in (*ENDED, "skipped", "upstream_failed")

        eventually(settled, seconds=300, every=2)
        return questions[0]

    def finish(self, source, run, kind="sync"):
        """The run's state, once it and all deliveries have ended."""

        def ended():
            self.airflow.check()
            state = self.runs(f"{source}_{kind}")[run]
            deliveries = self.runs(f"{source}_{'live_' * (kind == 'live')}deliver")
            return all(s in ENDED for s in (state, *deliveries.values())) and state

        return eventually(ended, seconds=400, every=1)

    def sync(self, source):
        run = self.trigger(f"{source}_sync")
        return run, self.finish(source, run)
