"""Where a store is, in a form that another process can rebuild it from, and that shows no password."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from parmod.utils.errors import UsageError

PASSWORD_VARIABLE = "PARMOD_STORE_PASSWORD"
_SECRET_OPTION = r"[\w-]*(?:password|passwd|passphrase|secret|token|credential|connection_string)[\w-]*|[\w-]*key|sig"


def is_url(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+]+://", text))


def redact(url: str) -> str:
    """The URL without its password. It cuts up to the last @, so that a password with raw / or ? goes too."""
    if not is_url(url):
        return url
    url = re.sub(rf"(?i)(?<=[?&])(?:{_SECRET_OPTION})=[^&]*&?", "", url).rstrip("?&")
    url = re.sub(r"^(https?://)[^:/@]*@", r"\1", url)  # a lone name there is a token
    return re.sub(r"://([^:/@]*):.*@", lambda match: f"://{match[1]}@" if match[1] else "://", url)


@dataclass(frozen=True)
class DataStoreParameters:
    """The plain data from which another process opens the same store.

    `dataclasses.asdict` gives JSON. `orchestrator_type` records the placement that the store serves.
    """

    store_type: str
    orchestrator_type: str = "process"
    store_params: dict[str, Any] = field(default_factory=dict, repr=False)
    orchestrator_params: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_url(cls, url: str | os.PathLike, orchestrator_type: str = "process") -> "DataStoreParameters":
        """The parameters of a folder or a store's URL."""
        url = os.fspath(url)
        if not is_url(url) or url.startswith("file://"):
            path = unquote(url.removeprefix("file://")) if is_url(url) else url
            return cls("folder", orchestrator_type, {"url": str(Path(path).expanduser().absolute())})
        try:
            parts = urlsplit(url)
            _ = parts.port
            if "@" in parts.path + parts.fragment:
                raise ValueError
        except ValueError:
            raise UsageError(f"{redact(url)} is no valid URL. Percent-encode any /, ?, # or @ in a password.") from None
        return cls(parts.scheme, orchestrator_type, {"url": url})

    @property
    def url(self) -> str:
        """Safe to show."""
        return redact(self.store_params["url"])

    @property
    def options(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.store_params["url"]).query))

    @property
    def credentials(self) -> tuple[str | None, str | None]:
        parts = urlsplit(self.store_params["url"])
        password = unquote(parts.password or "") or self.options.get("password") or os.environ.get(PASSWORD_VARIABLE)
        return unquote(parts.username or "") or None, password or None

    def scrub(self, text: str) -> str:
        secrets = [value for key, value in self.options.items() if re.fullmatch(_SECRET_OPTION, key, re.I)]
        for secret in filter(None, [self.credentials[1], *secrets]):
            text = text.replace(secret, "***")
        return text
