"""The settings in force for each scheme and prefix: calls, then variables, then a file."""

from .calls import configure
from .resolved import Settings
from .settings import scope_for, settings_for

__all__ = ["Settings", "configure", "scope_for", "settings_for"]
