"""Finding what is stored that no checkpoint needs, going by the manifests themselves."""

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import NAME, POOL, IndexFile, ManifestFile, locate


def dead_data(episode, history, mirror=None):
    """In `mirror`, or else anywhere in the episode's root but the mirror."""
    root, folder = locate(mirror or episode.root), locate(mirror or episode.folder)
    base = len(folder.path) - len(root.path)
    files = {name[base:] for name, _ in root.files() if not name.startswith("mirror/")}
    uploads = [u.path for u in root.uploads() if not u.path.startswith(f"{root.path}/mirror/")]
    if episode.subject == "run":
        live = _live_in_run(folder, files, history)
    elif episode.subject == "folder":
        live = {NAME, *(shard.name for shard in ManifestFile.find(folder).shards())}
    else:
        live = {locate(episode.uri_in(episode.folder)).name}
    return sorted(files - live) + [f"an upload of {path}" for path in uploads]


def _live_in_run(root, files, history):
    def inside(folder):
        return {name for name in files if name.startswith(f"{folder}/")}

    index, live = IndexFile(root).read(), {"tensorkeep.run", "tensorkeep.scores"}
    for entry in [*index.steps, *index.evidence]:
        manifest = _if_readable(root / entry.folder)
        live.add(f"{entry.folder}/{NAME}")
        live |= _paths_of(manifest, entry.folder) if manifest else set()
        # Damage is kept as it was found, and a step keeps the files of an unfinished rewind to it.
        if manifest is None or entry in index.evidence or entry.successors:
            live |= inside(entry.folder) | {f"{POOL}/{name}" for name in entry.pooled}
    # A late copy of a shard that was set aside with damage in it is the only sound one.
    set_aside = {name.partition("/")[2]: name for name in live & files if ".damaged-" in name}
    for name in files - live:
        kept = set_aside.get(last := name.partition("/")[2])
        if (
            kept
            and last in history.late_shards
            and _bytes_of(root / name) != _bytes_of(root / kept)
        ):
            live.add(name)
    used, late_shards = set(live), history.late_shards
    has_rotted = any(call.name == "damage" for call in history.calls)
    # A step whose manifest came late, and is whole, cannot be told from one out of a backup.
    for name in files - live:
        folder, _, last = name.partition("/")
        if last != NAME:
            continue
        if (manifest := _if_readable(root / folder)) is None:  # Nor can one that was damaged since.
            live |= inside(folder) | inside(POOL) if has_rotted else set()
            continue
        paths = _paths_of(manifest, folder)
        # Nor can one that has a shard to itself, because that came late too.
        own = {path for path in paths & files if path.rpartition("/")[2] in late_shards} - used
        if own or paths <= live & files:
            live |= {name, *own}
        # It keeps the shards that made it whole, though the steps that shared them have gone since.
        if name in history.late_manifests and paths <= files:
            live |= {name, *paths}
    return live


def _bytes_of(location):
    return fs.read_bytes(location.uri)


def _if_readable(folder):
    try:
        return ManifestFile.find(folder)
    except tensorkeep.CorruptCheckpointError:
        return None


def _paths_of(manifest, folder):
    return {f"{POOL if shard.pooled else folder}/{shard.name}" for shard in manifest.shards()}
