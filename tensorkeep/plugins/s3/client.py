"""One configured endpoint: its options, its connections, and how a request is made."""

import contextlib
import errno
import os
import re
import threading
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any, Literal

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError

from tensorkeep import filesystem as fs

from ..network.lanes import Lanes
from .carrier import Carrier, Receiver, carrying
from .checksums import checksum_of, confirm_unchanged
from .errors import FAILURES, DamagedError, StaleCredentialsError, translate
from .staging import Budget

MIN_PART, MAX_PART, MAX_PARTS = 5 << 20, 5 << 30, 10_000
_MAX_KEY_BYTES = 1024
_BUCKET = re.compile(r"[\w.-]{1,255}", re.ASCII)
_ENDPOINT = re.compile(r"https?://[^/@\s]+(/|$)")
_NOT_FOR_USERS = re.compile(r"Bucket$|Key$|Checksum|SSECustomer")
# Shared, because parsing S3's API model is most of the cost of a new client.
_models = botocore.session.get_session().get_component("data_loader")


class Client:
    """The plugin's store. Its keywords are the options of `configure("s3", ...)`."""

    def __init__(
        self,
        *,
        retry: fs.RetryPolicy,
        endpoint: str | None = None,
        region: str | None = None,
        profile: str | None = None,
        access_key_id: str | None = None,
        secret_access_key: str | None = None,
        session_token: str | None = None,
        anonymous: bool = False,
        requester_pays: bool = False,
        object_parameters: Mapping[str, Any] | None = None,
        connections: int = 48,
        part_size: int = 8 << 20,
        max_buffered: int = 96 << 20,
        addressing: Literal["auto", "path", "virtual"] | None = None,
        checksum: Literal["crc32", "md5"] = "crc32",
        conditional_writes: bool = True,
        conditional_reads: bool = True,
        bulk_delete: bool = True,
        equal_parts: bool = False,
    ) -> None:
        _require("part_size", MIN_PART <= part_size <= MAX_PART, "from 5 MiB to 5 GiB")
        _require("max_buffered", max_buffered >= 0, "at least 0")
        _require("endpoint", not endpoint or _ENDPOINT.match(endpoint), "like http://host:port")
        is_paired = bool(access_key_id) == bool(secret_access_key)
        _require("access_key_id", is_paired, "given together with secret_access_key")
        self.retry = retry
        self.object_parameters = dict(object_parameters or {})
        self.connections = connections
        self.part_size = part_size
        self.request_size = min(2 * part_size, MAX_PART)
        """Splitting less than this would cost more round trips than it saves time."""
        self.budget = Budget(max_buffered)
        self.checksum = checksum
        self.conditional_writes = conditional_writes
        self.conditional_reads = conditional_reads
        self.bulk_delete = bulk_delete
        self.equal_parts = equal_parts
        self._endpoint = endpoint
        self._requester_pays = requester_pays
        self._session_options = {
            "region_name": region,
            "profile_name": profile,
            "aws_access_key_id": access_key_id,
            "aws_secret_access_key": secret_access_key,
            "aws_session_token": session_token,
        }
        self._config = Config(
            signature_version=UNSIGNED if anonymous else None,
            retries={"mode": "standard", "total_max_attempts": 1},
            parameter_validation=False,
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            # boto never sees an object's bytes. The signature covers our checksum of them instead.
            s3={"payload_signing_enabled": False}
            | ({"addressing_style": addressing} if addressing else {}),
        )
        self._lanes = Lanes(connections)
        self._renewing = threading.Lock()
        self._carrier = Carrier(retry.stall_timeout)
        if not (
            anonymous or access_key_id or (os.environ.get("AWS_ACCESS_KEY_ID") and not profile)
        ):
            _check_settings_files()
        self._boto = self._connect()
        self._check_object_parameters()

    def capabilities(self) -> fs.Capabilities:
        return fs.Capabilities(
            atomic_commit=True,
            conditional_commit=self.conditional_writes,
            versioned_reads=True,
            request_size=self.request_size,
            concurrency=self.connections,
        )

    def identity(self) -> str:
        return str(self._boto.meta.endpoint_url)

    def close(self) -> None:
        self._carrier.close()

    def call(self, operation: str, **parameters: Any) -> Any:
        """Make a request that is safe to repeat, under the retry policy."""
        return self.retry.run(lambda: self.attempt(operation, parameters))

    def attempt(
        self, operation: str, parameters: Mapping[str, Any], receive: Receiver | None = None
    ) -> Any:
        """Make a request once. Its `Body` is a rope, and `receive` takes an object's bytes."""
        parameters = dict(parameters)
        content = parameters.pop("Body", None)
        with self._lanes, carrying(content, receive):
            boto = self._boto
            try:
                return _send(boto, operation, parameters)
            except DamagedError:
                if content is not None:
                    confirm_unchanged(content, parameters)
                raise
            except StaleCredentialsError:
                with self._renewing:
                    if self._boto is boto:
                        self._boto = self._connect()
            return _send(self._boto, operation, parameters)

    def _connect(self) -> Any:
        try:
            core = botocore.session.get_session()
            core.register_component("data_loader", _models)
            session = boto3.Session(botocore_session=core, **self._session_options)
            boto = session.client("s3", endpoint_url=self._endpoint, config=self._config)
        except (BotoCoreError, FileNotFoundError) as error:
            raise translate(error, "connect") from None
        bundle = core.get_config_variable("ca_bundle")
        self._carrier.authorities = bundle or os.environ.get("REQUESTS_CA_BUNDLE")  # As boto does.
        boto.meta.events.register("before-send.s3", self._carrier.send)
        boto.meta.events.register("before-sign.s3", self._adjust)
        return boto

    def _check_object_parameters(self) -> None:
        """They must suit an object of any size, and leave its name and checksum to us."""
        shapes = [
            self._boto.meta.service_model.operation_model(operation).input_shape
            for operation in ("PutObject", "CreateMultipartUpload")
        ]
        for name in self.object_parameters:
            if _NOT_FOR_USERS.match(name) or not all(name in shape.members for shape in shapes):
                raise ValueError(f"The option object_parameters of s3:// cannot set {name!r}")

    def _adjust(self, request: Any, operation_name: str, **details: object) -> None:
        if self._requester_pays:
            request.headers["x-amz-request-payer"] = "requester"
        if operation_name == "DeleteObjects":  # Older stores insist on this header.
            md5 = checksum_of(fs.Rope([memoryview(request.data)]), "md5")
            request.headers["Content-MD5"] = md5["ContentMD5"]


def address(path: str) -> dict[str, str]:
    """The request parameters that name the object at `path`."""
    bucket, key = split(path)
    if not key:
        raise IsADirectoryError("This is a bucket; name an object inside it")
    return {"Bucket": bucket, "Key": key}


def split(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("/")
    if not _BUCKET.fullmatch(bucket):
        raise OSError(errno.EINVAL, "A bucket's name consists of letters, digits, '.', '-' and '_'")
    if len(key.encode()) > _MAX_KEY_BYTES:
        raise OSError(errno.ENAMETOOLONG, f"An S3 key takes at most {_MAX_KEY_BYTES} bytes")
    return bucket, key


def _require(option: str, valid: object, expected: str) -> None:
    if not valid:
        raise ValueError(f"The option {option} of s3:// must be {expected}")


def _check_settings_files() -> None:
    """boto passes over a file that is missing, and would go on to use the machine's own role."""
    for variable in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        path = os.path.expanduser(os.path.expandvars(os.environ.get(variable, "")))
        if path and (os.path.isdir(path) or not os.path.exists(path)):
            raise PermissionError(errno.EACCES, f"{variable} names {path!r}, which is not a file")


def _send(boto: Any, operation: str, parameters: Mapping[str, Any]) -> Any:
    try:
        return getattr(boto, operation)(**parameters)
    except FAILURES as error:
        raise translate(error, operation) from None  # Its errors may quote a credential.
    except OSError as error:
        if isinstance(error, FileNotFoundError) and error.filename:  # A token file, say.
            raise translate(error, operation) from None
        _clear_frames(error)
        raise


def _clear_frames(error: OSError) -> None:
    """boto keeps `error` in a frame that it leads to, and that cycle would hold our buffers."""
    frame: FrameType | None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        with contextlib.suppress(RuntimeError):  # Up to the first that is still running.
            while frame:
                frame.clear()
                frame = frame.f_back
