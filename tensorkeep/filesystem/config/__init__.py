"""Configuration: which options exist, where their values are read, and which value wins."""

from .settings import Settings, configure, scope_for, settings_for

__all__ = ["Settings", "configure", "scope_for", "settings_for"]
