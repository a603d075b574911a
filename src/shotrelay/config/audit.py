"""The table `[audit]`."""

from shotrelay.config.fields import Table


class Audit(Table):
    pass
