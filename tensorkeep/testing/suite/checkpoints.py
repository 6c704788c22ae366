"""The point of it all: a checkpoint is whole or absent, wherever its writer dies."""


class CheckpointContract:
    pass
