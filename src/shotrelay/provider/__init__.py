"""How shotrelay fits into any Airflow: its metadata, its DAG bundle and its configuration."""
