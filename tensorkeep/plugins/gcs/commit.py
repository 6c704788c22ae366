"""Publishing an object exactly once, even if replies get lost."""

import errno
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from tensorkeep import filesystem as fs

from .client import Client, Resource
from .errors import ThrottledError
from .names import Name
from .objects import describe

_SIGNATURES = "tensorkeep-writers"
_SIGNATURES_KEPT = 64
_INHERITED = (
    *("contentType", "contentEncoding", "contentLanguage"),
    *("contentDisposition", "cacheControl", "customTime"),
)


@dataclass
class Commit:
    """One new generation of an object, signed in its metadata so that we know it again."""

    name: Name
    condition: str | None = None
    """The generation that it must replace: "0" for none, or None for any."""
    like: Resource = field(default_factory=dict)
    """An object whose metadata it takes over, with the signatures of that object's writers."""
    signature: str = field(default_factory=lambda: secrets.token_hex(8))
    in_doubt: bool = False
    """Whether an attempt has failed in a way that leaves open if it landed."""

    @property
    def resource(self) -> Resource:
        signatures = " ".join([*signatures_on(self.like), self.signature][-_SIGNATURES_KEPT:])
        return {
            "name": self.name.key,
            "contentType": "application/octet-stream",
            **{key: self.like[key] for key in _INHERITED if key in self.like},
            "metadata": {**(self.like.get("metadata") or {}), _SIGNATURES: signatures},
        }

    def run(
        self,
        client: Client,
        attempt: Callable[[], Resource],
        progress: Callable[[], object] | None = None,
    ) -> Resource:
        """Repeat `attempt` until it lands. A refusal may be the work of an earlier attempt."""

        def watched() -> Resource:
            try:
                return attempt()
            except (ConnectionError, TimeoutError) as error:
                self.in_doubt |= not isinstance(error, ThrottledError)
                raise

        try:
            return client.retry.run(watched, progress=progress)
        except (fs.FileChangedError, FileNotFoundError) as refusal:
            current = describe(client, self.name) if self.in_doubt else None
            if current and self.signature in signatures_on(current):
                return current
            raise self.explain(refusal) from None

    def explain(self, refusal: OSError) -> OSError:
        if isinstance(refusal, fs.FileChangedError) and self.condition == "0":
            return FileExistsError(errno.EEXIST, "The object already exists")
        return refusal


def condition_for(if_absent: bool, if_version: fs.Version | None) -> str | None:
    if if_absent:
        return "0"
    return None if if_version is None else str(if_version)


def signatures_on(resource: Resource) -> list[str]:
    """The latest commits that made up an object, oldest first."""
    return str((resource.get("metadata") or {}).get(_SIGNATURES, "")).split()
