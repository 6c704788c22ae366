"""Mistakes that the product could have made, each of which the campaign must notice."""

import threading

from tensorkeep.checkpoint import commit, reading
from tensorkeep.checkpoint.manager.index import Holdings
from tensorkeep.checkpoint.manager.sweeping import Garbage
from tensorkeep.filesystem.location import Location
from tensorkeep.plugins.gcs import client, errors

from . import episode


def skips_checksums():
    reading._mismatches = lambda runs, buffers: []


def takes_errors_for_absence():
    client.error_for = lambda status, body, **details: (
        FileNotFoundError() if status > 500 else errors.error_for(status, body, **details)
    )


def deletes_before_committing():
    replaced_shards = commit.Attempt._replaced_shards

    def delete_now(attempt):
        attempt.directory.delete_files(replaced_shards(attempt))
        return []

    commit.Attempt._replaced_shards = delete_now


def ignores_conditions():
    write = Location.write
    Location.write = lambda location, buffers, **conditions: write(location, buffers)


def frees_shared_shards():
    Holdings.holds_pooled = lambda holdings, shard: holdings.holds("", shard)


def collects_nothing():
    Garbage.delete = lambda garbage, root: None


def hangs():
    episode.WATCHDOG_SECONDS = 0.5
    Garbage.delete = lambda garbage, root: threading.Event().wait()


FLAWS = {
    flaw.__name__: flaw
    for flaw in (
        *(skips_checksums, takes_errors_for_absence, deletes_before_committing),
        *(ignores_conditions, frees_shared_shards, collects_nothing, hangs),
    )
}
