"""Registers the dashboard."""

from airflow.plugins_manager import AirflowPlugin


class ReplicationPlugin(AirflowPlugin):
    name = "shotrelay"
