"""The options of an s3:// URL, which are text, as the values that S3's clients take."""

import inspect
from collections.abc import Mapping
from typing import Any

from parmod.stores.parameters import DataStoreParameters
from parmod.utils.errors import UsageError, import_extra, unknown
from parmod.utils.settings import convert

_ALIASES = {"region_name": "region", "username": "key", "password": "secret"}
_EXTRA_OPTIONS = {
    "region": "",
    "profile": "",
    "default_block_size": 0,
    "use_listings_cache": False,
    "skip_instance_cache": True,
}


def s3fs_defaults() -> dict[str, Any]:
    signature = inspect.signature(import_extra("s3fs", "s3", "An s3:// store").S3FileSystem.__init__)
    known = {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if parameter.default is not parameter.empty
    }
    return {name: default for name, default in known.items() if not name.endswith("_kwargs")} | _EXTRA_OPTIONS


def s3_options(parameters: DataStoreParameters, known: Mapping[str, Any]) -> dict[str, Any]:
    """`known` has a value of each option's type. Credentials before the bucket come out as `key` and `secret`."""
    options: dict[str, Any] = {}
    for given, text in parameters.options.items():
        if (name := _ALIASES.get(given, given)) not in known:
            raise UsageError(unknown("option of an S3 URL:", name, known))
        options[name] = convert(given, text, type(known[name])) if isinstance(known[name], int) else text
    user, password = parameters.credentials
    return options | ({"key": user, "secret": password or options.get("secret")} if user else {})
