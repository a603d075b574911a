"""The table `[backup]`."""

from shotrelay.config.fields import Table


class Backup(Table):
    pass
