"""The fake GCS server, and `gcs_root` on it."""
