"""Choosing one identity from the settings, and proving it in each request."""

import base64
import hmac
import inspect
import os
import re
import threading
import time
from typing import Any
from urllib.parse import quote, urlencode

from tensorkeep import filesystem as fs

API_VERSION = "2021-12-02"
_SCOPE = "https://storage.azure.com/.default"
_RENEW_SECONDS = 300
_PRINCIPAL = ("tenant_id", "client_id", "client_secret")
_IDENTITIES = {"credential", "account_key", "sas_token", "client_secret"}
_FIELDS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "blobendpoint": "endpoint",
    "sharedaccesssignature": "sas_token",
}
_SIGNED_HEADERS = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type"),
    *("date", "if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)


class Login:
    """An account's settings and exactly one identity, so that a refused one has no stand-in."""

    def __init__(self, *, anon: bool | None, **options: Any) -> None:
        settings = _with_environment(options, is_anonymous=bool(anon))
        self.account: str | None = settings.get("account_name")
        self.endpoint: str | None = settings.get("endpoint")
        self.key, self.sas, self._credential = b"", "", None
        self._token, self._expires, self._lock = "", 0.0, threading.Lock()
        if anon is None:
            anon = os.environ.get("AZURE_STORAGE_ANON", "").lower() not in ("", "false", "f", "0")
        if "credential" in settings:
            self._credential = settings["credential"]
            require("credential", hasattr(self._credential, "get_token"), "from azure.identity")
        elif key := settings.get("account_key", "").strip():
            is_base64 = len(key) % 4 == 0 and re.fullmatch("[A-Za-z0-9+/]+={0,2}", key)
            require("account_key", is_base64, "the whole key, in base64")
            self.key = base64.b64decode(key)
        elif "sas_token" in settings:
            self.sas = quote(settings["sas_token"].strip().lstrip("?"), safe="%&=")
            require("sas_token", "&sig=" in f"&{self.sas}", "a whole query string, with its sig=")
        elif settings.keys() & _PRINCIPAL:
            for name in _PRINCIPAL:
                require(name, name in settings, "set for a service principal")
            self._credential = _identity().ClientSecretCredential(*map(settings.get, _PRINCIPAL))
        elif not anon:
            has_no_string = "connection_string" not in settings
            require("connection_string", has_no_string, "given a key or a SAS, unless anon=True")
            self._credential = _default_credential()
        is_safe = not self._credential or (self.endpoint or "https:").startswith("https:")
        require("endpoint", is_safe, "https://, to carry a Microsoft Entra token")

    def authorization(
        self, account: str, method: str, path: str, query: dict[str, str], headers: dict[str, str]
    ) -> str | None:
        """The Authorization header, if any. `path` is quoted, and `headers` are in lower case."""
        if not self.key:
            return self.bearer()
        # Azure's collation ignores hyphens, and puts an underscore before digits.
        names = sorted(headers, key=lambda name: name.replace("-", "").replace("_", " "))
        signature = self._sign(
            method,
            *(headers.get(name, "") for name in _SIGNED_HEADERS),
            *(f"{name}:{headers[name]}" for name in names if name.startswith("x-ms-")),
            f"/{account}{path}",
            *(f"{name}:{query[name]}" for name in sorted(query)),
        )
        return f"SharedKey {account}:{signature}"

    def read_sas(self, account: str, container: str, name: str) -> str:
        """A SAS with which the service reads a copy's source. A key signs one for that blob."""
        if not self.key:
            return self.sas
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
        blob = f"/blob/{account}/{container}/{name}"
        signature = self._sign("r", "", expiry, blob, *[""] * 3, API_VERSION, "b", *[""] * 7)
        return urlencode({"sp": "r", "se": expiry, "sv": API_VERSION, "sr": "b", "sig": signature})

    def bearer(self) -> str | None:
        if self._credential is None:
            return None
        with self._lock:
            if time.time() > self._expires - _RENEW_SECONDS:
                self._token, self._expires = _fetch_token(self._credential)
            return f"Bearer {self._token}"

    def _sign(self, *lines: str) -> str:
        return base64.b64encode(hmac.digest(self.key, "\n".join(lines).encode(), "sha256")).decode()


def require(option: str, valid: object, expected: str) -> None:
    if not valid:
        raise ValueError(f"The option {option} of az:// must be {expected}")


def _with_environment(options: dict[str, Any], *, is_anonymous: bool) -> dict[str, Any]:
    """The options that are set, with adlfs's variables and a connection string's fields."""
    settings = {name: value for name, value in options.items() if value is not None}
    given = settings.keys() & {"connection_string", *_IDENTITIES, *_PRINCIPAL}
    # A variable may complete a configured service principal, but never replace an identity.
    usable = ["account_name"] if "connection_string" not in given else []
    if given or not is_anonymous:
        usable += _PRINCIPAL if given <= {*_PRINCIPAL} else ()
        usable += () if given else ("connection_string", "account_key", "sas_token")
    variables = {name: os.environ.get(f"AZURE_STORAGE_{name.upper()}") for name in usable}
    settings = {name: value for name, value in variables.items() if value} | settings
    if "connection_string" in settings:
        fields = _fields_of(settings["connection_string"], settings.get("account_name"))
        if not given and fields.keys() & _IDENTITIES:  # Among variables it wins, as in adlfs.
            settings = {name: settings[name] for name in settings.keys() - _IDENTITIES}
        for name in fields.keys() & settings.keys() - {"endpoint"}:
            require(name, fields[name] == settings[name], "the same as in the connection string")
        settings = fields | settings
    if given and len(rivals := sorted(settings.keys() & _IDENTITIES)) > 1:
        raise ValueError(f"az:// takes one identity, but was given {' and '.join(rivals)}")
    for name, value in settings.items():
        require(name, not isinstance(value, str) or value.strip(), "more than empty text")
    return settings


def _fields_of(connection_string: str, account: str | None) -> dict[str, str]:
    """The options that a connection string stands for."""
    pairs = (field.partition("=") for field in connection_string.split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if "blobendpoint" not in fields:
        account = fields.get("accountname", account)
        require("connection_string", account, "given an AccountName or a BlobEndpoint")
        host = f"{account}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
        fields["blobendpoint"] = f"{fields.get('defaultendpointsprotocol', 'https')}://{host}"
    return {option: fields[name] for name, option in _FIELDS.items() if name in fields}


def _identity() -> Any:
    try:
        import azure.identity
    except ImportError:
        raise fs.PluginError(
            "Without a key or a SAS, az:// needs azure-identity: pip install azure-identity"
        ) from None
    return azure.identity


def _default_credential() -> Any:
    """Azure's chain passes over an identity that is half set up, and would use the machine's."""
    if os.environ.get("AZURE_CLIENT_SECRET") or os.environ.get("AZURE_CLIENT_CERTIFICATE_PATH"):
        return _identity().EnvironmentCredential()
    if os.environ.get("AZURE_FEDERATED_TOKEN_FILE"):
        return _identity().WorkloadIdentityCredential()
    return _identity().DefaultAzureCredential()


def _fetch_token(credential: Any) -> tuple[str, float]:
    try:
        if inspect.iscoroutinefunction(credential.get_token):  # adlfs takes only this kind.
            from fsspec.asyn import get_loop, sync

            token = sync(get_loop(), credential.get_token, _SCOPE)
        else:
            token = credential.get_token(_SCOPE)
    except Exception as error:
        # Its text may quote a secret, so only its kind and Entra's codes are shown.
        cause = ", ".join([type(error).__name__, *re.findall(r"AADSTS\d+", str(error))])
        said = f"{type(credential).__name__} gave no token ({cause})"
        kinds = {kind.__name__ for e in (error, error.__cause__) for kind in type(e).__mro__}
        if kinds & {"ServiceRequestError", "ServiceResponseError", "ConnectionError"}:
            raise ConnectionError(said) from None
        raise PermissionError(f"{said}; check it, run `az login`, or set anon=True") from None
    return token.token, token.expires_on
