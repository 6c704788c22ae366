"""Puts the loopback guard into every Python process that a test starts."""

import loopback_guard

loopback_guard.install()
