"""The private names that tests use, so that moving one changes this table and no test.

Each is imported on first use, since some bring a framework with them. Where two modules have the
same name for different things, `alias=name` tells them apart.
"""

import importlib

_NAMES = {
    "cache": "disk folder",
    "cache.expiring": "ExpiringMap",
    "cache.source": "Tally",
    "checkpoint.foreign": "bundle_index export huggingface opening foreign_staging=staging",
    "checkpoint.foreign.detect": "open_source",
    "checkpoint.foreign.extents": "CRC32 CRC32C",
    "checkpoint.foreign.writers": "WRITERS",
    "checkpoint.format": "attempts frames header limits manifest pieces single_file",
    "checkpoint.format.boxes": "Box boxes_of_range ranges_of_box tiles",
    "checkpoint.format.errors": "NewerFormatError",
    "checkpoint.format.manifest": "NAME POOL",
    "checkpoint.format.pieces": "Frame Piece Shard UnreadableError digests_of",
    "checkpoint.load": "fetch manifest_file native load_versions=versions",
    "checkpoint.load.manifest_file": "ManifestFile",
    "checkpoint.load.plan": "Planner merge_ranges",
    "checkpoint.load.slices": "Picks",
    "checkpoint.load.source": "Fill ReadOptions",
    "checkpoint.ranks.joining": "join",
    "checkpoint.ranks.stop": "StopVote",
    "checkpoint.run": "cadence committer expiry following run_gc=gc index_format index_limits pins",
    "checkpoint.run.gc": "collect",
    "checkpoint.run.guarding": "spare_runs",
    "checkpoint.run.index": "Entry Holdings Index",
    "checkpoint.run.index_store": "IndexFile",
    "checkpoint.run.steps": "is_run list_steps",
    "checkpoint.run.sweep": "Garbage",
    "checkpoint.save": "background commit hashing paging sending shards snapshot stage",
    "integrations.dcp.merging": "merge",
    "checkpoint.save.coding": "Base",
    "checkpoint.save.payloads": "Contents SendOptions WriteOptions _storage payload",
    "checkpoint.save.shards": "ShardWriter",
    "checkpoint.save.stage": "SnapshotBuffer",
    "checkpoint.tools": "comparing converting mirroring",
    "checkpoint.tools.mirroring": "mirroring_runs=runs",
    "checkpoint.tools.damage": "check_files",
    "checkpoint.tools.outline": "named_values",
    "checkpoint.tools.verifying": "verify_checkpoint",
    "cli": "app problems",
    "cli.app": "main",
    "cli.convert": "convert",
    "cli.gc": "gc_gc=gc",
    "cli.inspect": "tree_rows",
    "cli.problems": "Status",
    "filesystem": "parallel registry retry transfer uri validation",
    "filesystem.config": "settings_for",
    "filesystem.config.settings": "configured=_state describe",
    "filesystem.defaults": "with_defaults",
    "filesystem.directories": "check_below_root",
    "filesystem.errors": "redact",
    "filesystem.layers": "caching",
    "filesystem.layers.caching": "caching_Caching=Caching cached",
    "filesystem.layers.catalog": "Catalog",
    "filesystem.layers.metering": "Counters counters_for metered",
    "filesystem.layers.retrying": "retrying",
    "filesystem.location": "Location locate",
    "filesystem.ops": "STORE_SLOTS",
    "filesystem.parallel": "sleep",
    "filesystem.store": "store_Caching=Caching",
    "integrations.trainer.position": "Generators Position",
    "integrations.trainer.run": "Start TrainerRun",
    "plugins": "plugins_memory=memory s3",
    "plugins.fsspec": "generic",
    "plugins.gcs": "client errors",
    "plugins.gcs.objects": "Name",
    "plugins.gcs.upload": "ObjectCommit upload",
    "plugins.local": "locking staging system writing",
    "plugins.local.system": "opened",
    "plugins.memory": "OPS",
    "plugins.network": "sockets tls",
    "plugins.network.multipart": "MemoryBudget ObjectWriter PartLimits PartUploader",
    "plugins.network.transport": "ConnectionPool Route",
    "plugins.s3": "conditions signed",
    "plugins.s3.client": "MAX_PART MAX_PARTS MIN_PART",
    "process": "cores threads",
    "process.properties": "cached_property",
    "process.threads": "end_idle_helpers",
    "runtime": "tree",
    "runtime.adapters": "torch_adapter=torch",
    "runtime.adapters.jax": "jax_memory=memory",
    "runtime.adapters.torch": "torch_devices=devices torch_memory=memory",
    "runtime.adapters.torch.composite": "split",
    "runtime.adapters.torch.memory": "Staged",
    "runtime.dtypes": "dtype_named name_of",
    "runtime.flatten": "flatten",
    "runtime.registry": "_BUILT_IN runtime_named",
    "runtime.scope": "Scope",
    "runtime.table": "HostTensor Spec finish_all",
    "runtime.tree": "build tree_versions=versions",
    "runtime.tree.names": "Leaves",
    "runtime.values.standard_codecs": "CODECS",
    "testing.faults": "Faults Pause serve",
    "testing.gcs": "FakeGCS",
    "testing.suite.subject": "Subject at_once content same",
    "util": "buffers",
    "util.batching": "batch_by_size",
    "util.units": "parse_duration parse_size",
}
_HOMES = {
    word.partition("=")[0]: (f"tensorkeep.{module}".rstrip("."), word.rpartition("=")[2])
    for module, words in _NAMES.items()
    for word in words.split()
}


def __getattr__(alias):
    if alias not in _HOMES:
        raise AttributeError(f"Add {alias!r} to the table in {__name__}")
    home, name = _HOMES[alias]
    module = importlib.import_module(home)
    return (
        getattr(module, name)
        if hasattr(module, name)
        else importlib.import_module(f"{home}.{name}")
    )
