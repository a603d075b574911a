"""The processes of an Airflow that a test has started."""

import psutil


def family(service):
    parent = psutil.Process(service.process.pid)
    return [parent, *parent.children(recursive=True)]


def task_process(deployment, dag, run, task):
    pid = deployment.tasks(dag, run)[task]["pid"]
    (process,) = (p for p in family(deployment.airflow.services["scheduler"]) if p.pid == pid)
    return process


def ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
