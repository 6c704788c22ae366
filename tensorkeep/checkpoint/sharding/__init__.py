"""Several ranks saving one checkpoint: how they talk, what they must agree on, who writes what."""
