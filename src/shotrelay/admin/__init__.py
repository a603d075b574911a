"""What a data manager does now and then, outside the nightly runs."""
