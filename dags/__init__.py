"""The folder that Airflow is pointed at."""
