"""Keeping cloud clients on loopback."""

import os

_SWITCHES = {
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "FETCH_RAW_TOKEN_EXPIRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testingtesting",
    "TPU_SKIP_MDS_QUERY": "1",
    "MINIO_UPDATE": "off",
    "MINIO_CALLHOME_ENABLE": "off",
}
_POINTERS = (
    *("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"),
    *("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"),
)


def stay_offline() -> None:
    """Stop the credential and telemetry probes of cloud clients, here and in child processes.

    Call it before they are imported. It replaces any AWS credentials in the environment.
    """
    os.environ.update(_SWITCHES)
    for name in _POINTERS:
        os.environ.pop(name, None)
