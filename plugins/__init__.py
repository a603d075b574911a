"""The dashboard inside the Airflow UI. Airflow finds it by its entry point."""
