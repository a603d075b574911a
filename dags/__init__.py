"""The folder of the DAG bundle."""
