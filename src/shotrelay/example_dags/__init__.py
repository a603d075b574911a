"""DAGs for a site to copy into its own folder. The bundle doesn't load them."""
