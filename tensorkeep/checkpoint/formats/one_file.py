"""The base of the formats that are one file."""

from ...filesystem import Stat
from ...filesystem.location import Location
from ...runtime.flatten import flatten_metadata
from ..pieces import Shard
from ..reading import PieceSource
from ..versions import confirm_version


class OneFileSource(PieceSource):
    def __init__(self, location: Location, stat: Stat) -> None:
        super().__init__()
        self.location, self._stat = location, stat
        self.metadata = flatten_metadata(None)
        self.shard = Shard(location.name, stat.size, 0, b"")
        self.stats[self.shard] = stat

    def shard_location(self, shard: Shard) -> Location:
        return self.location

    def confirm_unchanged(self) -> None:
        confirm_version(self.location, self._stat)
