"""Copies and moves that never leave the server."""

import contextlib
import errno

from tensorkeep import filesystem as fs

from .client import Client, Resource
from .commit import Commit
from .names import Name, object_name
from .objects import delete_if_present, describe


def copy(client: Client, source: str, target: str, *, overwrite: bool) -> None:
    _rewrite(client, object_name(source), object_name(target), overwrite)


def rename(client: Client, source: str, target: str, *, overwrite: bool) -> None:
    """Copy, then delete the generation that was copied: a newer one is somebody else's file."""
    name = object_name(source)
    copied = _rewrite(client, name, object_name(target), overwrite)
    if source != target:
        with contextlib.suppress(fs.FileChangedError):
            delete_if_present(client, name, ifGenerationMatch=copied["generation"])


def _rewrite(client: Client, source: Name, target: Name, overwrite: bool) -> Resource:
    """Returns the generation of `source` that it copied."""
    original = describe(client, source)
    if original is None:
        raise FileNotFoundError(errno.ENOENT, "No such object")
    commit = Commit(target, None if overwrite else "0", like=original)
    url = f"{source.url}/rewriteTo{target.url.removeprefix('/storage/v1')}"
    query = {"sourceGeneration": original["generation"], "ifGenerationMatch": commit.condition}
    step: Resource = {}

    def attempt() -> Resource:
        nonlocal step
        while not step.get("done"):  # Between locations or storage classes, it takes many calls.
            token = step.get("rewriteToken")
            step = client.call("POST", url, commit.resource, rewriteToken=token, **query)
            if not step.get("done") and not step.get("rewriteToken"):
                raise OSError(errno.EIO, "GCS neither finished the copy nor said how to go on")
        return step

    commit.run(client, attempt, lambda: step.get("totalBytesRewritten"))
    return original
