"""Decides where the server listens and who may use it."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence

from kernweave.serving.errors import Refusal
from kernweave.support.errors import InputError

_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d{1,5})?", re.ASCII)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#*\s]*")

# Nobody can register these names on the internet, so no web page has one. The first are those by
# which a container reaches its host, and the others those of containers and of a local network.
_CONTAINER_HOSTS = "host.docker.internal", "host.containers.internal"
_PRIVATE_NAME = re.compile(r"[^.]+|.+\.(?:internal|local|localhost|svc|home\.arpa)")


def _host_name(authority: str) -> str | None:
    """Returns the name or address in a Host header, without its port."""
    match = _HOST.fullmatch(authority.lower())
    return match and (match["address"] or match["name"])


def _digest(key: str) -> bytes:
    """Keys are compared by their digests, so that the time does not depend on a key's length."""
    return hashlib.sha256(key.encode()).digest()


def _checked_origin(given: str, has_key: bool) -> str:
    if given == "*":
        if not has_key:
            raise InputError("--allow-origin '*' lets in every web page, so it needs an API key")
        return given
    origin = given.lower()
    if not _ORIGIN.fullmatch(origin) and not _ORIGIN.fullmatch(origin := origin.removesuffix("/")):
        raise InputError(f"--allow-origin {given!r} should look like http://localhost:3000")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)  # as browsers send it


class Access:
    """The address to listen on, and the hosts, origins and key that a request may have."""

    def __init__(
        self,
        host: str,
        port: int,
        key: str | None = None,
        origins: Sequence[str] = (),
        hosts: Sequence[str] = (),
    ) -> None:
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            raise InputError("the API key must be one word of printable ASCII characters")
        self._key = None if key is None else _digest(key)
        self.origins = [_checked_origin(origin, key is not None) for origin in origins]
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InputError(f"--host {host!r} has no address: {error}") from None
        found.sort(key=lambda entry: entry[0] != socket.AF_INET)
        self._family, self._address = found[0][0], found[0][4]
        self._is_local = ipaddress.ip_address(self._address[0]).is_loopback
        if not self._is_local and key is None:
            raise InputError(
                f"other machines can reach --host {host}, so it needs an API key: "
                "set KERNWEAVE_API_KEY, or give --api-key-file"
            )
        self._names = {"localhost", *_CONTAINER_HOSTS, host.lower()}
        if not self._is_local:
            self._names.add(socket.gethostname().lower())
        for given in hosts:
            if (name := _host_name(given)) is None:
                raise InputError(f"--allow-host {given!r} should look like models.example.com")
            self._names.add(name)

    def listen(self) -> socket.socket:
        try:
            listener = socket.create_server(self._address, family=self._family)
        except OSError as error:
            host, port = self._address[:2]
            cause = str(error.strerror).partition(" (while")[0]
            raise InputError(f"cannot listen on port {port!s} of {host}: {cause}") from None
        # Events are small, and must not wait until earlier ones are acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def _is_own_host(self, name: str) -> bool:
        """A page that rebinds its name to this machine still sends that name, never an address."""
        if name in self._names:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self._is_local
        except ValueError:
            return not self._is_local and bool(_PRIVATE_NAME.fullmatch(name))

    def check_sender(self, headers: Mapping[str, str]) -> None:
        """Refuses what a web page has sent, unless its origin is allowed."""
        if not self._is_own_host(_host_name(headers.get("host", "")) or ""):
            message = "the Host header does not name this server; --allow-host adds a name"
            raise Refusal(message, 403, "host_not_allowed")
        if (origin := headers.get("origin")) is not None:
            is_allowed = "*" in self.origins or origin in self.origins
        else:  # Browsers send no Origin for an image or a link.
            is_allowed = headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        if not is_allowed:
            message = "web pages may not use this server; --allow-origin lets one in"
            raise Refusal(message, 403, "origin_not_allowed")

    def check_key(self, headers: Mapping[str, str]) -> None:
        if self._key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not any(hmac.compare_digest(_digest(key), self._key) for key in offered):
            message = "the API key is missing or wrong; send it as a Bearer token or as x-api-key"
            raise Refusal(message, 401, "invalid_api_key")
