"""Decides which key a route needs."""

import hashlib
import hmac
from collections.abc import Mapping

from render_serve.protocol.errors import Forbidden, Unauthorized
from render_serve.protocol.worker import TRUNCATE_PATH

HEALTH_PATHS = frozenset({"/health", "/ready"})
_ADMIN_PREFIXES = ("/_resource_governor/", TRUNCATE_PATH)


def _digest(key: bytes) -> bytes:
    # Digests have one length, so a comparison does not reveal the key's.
    return hashlib.sha256(key).digest()


class Keys:
    def __init__(self, api_key: str | None, admin_key: str | None) -> None:
        self._api = None if api_key is None else _digest(api_key.encode())
        self._admin = None if admin_key is None else _digest(admin_key.encode())

    def check(self, path: str, headers: Mapping[bytes, bytes]) -> None:
        needs_admin = self._admin is not None and path.startswith(_ADMIN_PREFIXES)
        is_open = self._api is None or path in HEALTH_PATHS or f"{path}/".startswith("/ui/")
        if is_open and not needs_admin:
            return
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = [_digest(headers.get(b"x-api-key", b""))]
        if scheme.lower() == b"bearer":
            offered.append(_digest(bearer.strip()))
        if _holds(offered, self._admin):
            return
        if self._api is not None and not _holds(offered, self._api):
            raise Unauthorized("send a valid key, as a Bearer token or in x-api-key")
        if needs_admin:
            raise Forbidden("cache control needs the admin key (--admin-key)")


def _holds(offered: list[bytes], key: bytes | None) -> bool:
    return key is not None and any(hmac.compare_digest(digest, key) for digest in offered)
