"""`shotrelay.toml`, as checked values."""

from shotrelay.config.load import find, load
from shotrelay.config.model import Config, Link, Site, Source

__all__ = ["Config", "Link", "Site", "Source", "find", "load"]
