"""Problems, their acknowledgements and retries, and the record of messages about them."""
