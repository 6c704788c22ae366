"""Layers: each takes an ops table and returns one that does one more job."""
