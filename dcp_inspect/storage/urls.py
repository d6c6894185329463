"""From a URL and its `storage_options` to a `RemoteStore`. `store_at` calls this."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import fsspec

from dcp_inspect.errors import CheckpointError, MissingExtraError, UsageError
from dcp_inspect.storage import caches, failures
from dcp_inspect.storage.remote_store import BUCKET_PACKAGES, RemoteStore, split_chain
from dcp_inspect.tasks import REQUESTS_AT_ONCE
from dcp_inspect.wording import printable, quoted

# Before an @ stands a password or a web token, but also Azure's container, or a user's name.
_CREDENTIALS_IN_LABEL = re.compile(
    r"(?<=://)(?<!github://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@|\?.*=.*"
)
_SECRET_OPTION = re.compile(r"key|secret|token|pass|user|auth|cred|sas|connection|header", re.I)
_CACHE_PROTOCOLS = ("blockcache", "cached", "filecache", "simplecache")


def connect(url: str, options: Mapping[str, Any]) -> RemoteStore:
    label = _CREDENTIALS_IN_LABEL.sub("", url)
    secrets = _secrets(url, label, options)
    protocol = label.partition("://")[0]
    try:
        options = _with_enough_connections(protocol, options)
        options = _with_current_archive(url, options)
        filesystem, root = fsspec.core.url_to_fs(url, **options)
    except CheckpointError:
        raise
    except ImportError as error:
        package = BUCKET_PACKAGES.get(protocol)
        cure = f"Run `pip install {package}`." if package else f"fsspec says: {printable(error)}"
        message = f"Opening {quoted(label)} needs a package that is not installed. {cure}"
        raise MissingExtraError(message) from None
    except Exception as error:  # each filesystem has its own exceptions
        text = failures.safe_text(error, secrets)
        message = f"Cannot open {quoted(label)}: {text}. Check the URL and options."
        raise UsageError(message) from None
    path, rest = split_chain(label)
    label = (path.removesuffix("/") if root else path) + rest
    store = RemoteStore(filesystem, root.rstrip("/"), label, secrets)
    return replace(store, archive_info=store.current_archive_info())


def _with_enough_connections(protocol: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """S3's client keeps ten connections unless it is told otherwise."""
    if BUCKET_PACKAGES.get(protocol) != "s3fs":
        return options
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs")
    chosen = options.get("config_kwargs", configured) or {}
    return {**options, "config_kwargs": {"max_pool_connections": REQUESTS_AT_ONCE, **chosen}}


def _with_current_archive(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """In zip://step::filecache::s3://runs/all.zip, make the cache give the current all.zip."""
    archive_url = split_chain(url)[1].removeprefix("::")
    protocol = archive_url.partition("::")[0]
    if protocol not in _CACHE_PROTOCOLS:
        return options
    # The options of a chain are given by protocol.
    protocols = [link.partition("://")[0] for link in archive_url.split("::")]
    archive = connect(archive_url, {name: options[name] for name in protocols if name in options})
    folder, name = archive.parent()
    info = folder.current_info(name)
    if info is None:
        raise FileNotFoundError(archive.label)
    cache_folder = caches.folder_for_version(archive.filesystem, archive.root, info)
    return {**options, protocol: {**options.get(protocol, {}), "cache_storage": cache_folder}}


def _secrets(url: str, label: str, options: Mapping[str, Any]) -> tuple[str, ...]:
    """The texts that no message may show. Very short ones would be found in ordinary words."""
    hidden = []
    for login in re.findall(r"://([^/]*)@", url):
        for part in login.split(":"):
            if unquote(part) not in label:
                hidden.append(unquote(part))
    hidden += _secret_options(options)
    return tuple(secret for secret in hidden if len(secret) > 3)


def _secret_options(options: Mapping[str, Any], inside_a_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        is_secret = inside_a_secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secret_options(value, is_secret)
        elif is_secret and isinstance(value, str):
            yield value
