"""The table `[notify]`."""

from shotrelay.config.fields import Table


class Notify(Table):
    pass
