"""What the dashboard and the metrics show of the deployment and its links."""
