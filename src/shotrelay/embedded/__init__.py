"""PostgreSQL, Airflow and the demo, run as subprocesses."""
