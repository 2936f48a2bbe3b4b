"""The server's listening socket and allowed host names and origins."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from specs.support.errors import UserError

API_KEY_ENV_VAR = "GPUPLAN_API_KEY"


class ListenAddress:
    """A socket that is bound on construction, so that a port conflict is reported before the model loads."""

    def __init__(
        self,
        host: str,
        port: int,
        api_key: str | None = None,
        allowed_hosts: Iterable[str] = (),
        allowed_origins: Iterable[str] = (),
    ) -> None:
        self.allowed_origins = frozenset(map(_normalize_origin, allowed_origins))
        try:
            address_infos = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise UserError(f"cannot resolve {host!r}; pass a local address with --host") from None
        family, *_, socket_address = min(address_infos)  # IPv4, if the name has both
        self.is_loopback = ipaddress.ip_address(socket_address[0]).is_loopback
        self.api_key = (api_key or "").strip() or None
        if not (self.is_loopback or self.api_key):
            raise UserError(f"non-loopback host {host} requires an API key: set {API_KEY_ENV_VAR} or --api-key")
        try:
            self.socket = socket.create_server(socket_address, family=family)
        except OSError as error:
            raise UserError(
                f"cannot listen on {host}, port {port}: {error.strerror}; change --port or --host"
            ) from None
        # Connections inherit TCP_NODELAY, which sends tokens without delay. asyncio sets it only on sockets it creates.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._allowed_hosts = {name.lower() for name in ("localhost", host, *allowed_hosts)}

    @property
    def url(self) -> str:
        host, port, *_ = self.socket.getsockname()
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def is_allowed_host(self, header: str) -> bool:
        """Return whether the Host `header` is allowed. This prevents DNS rebinding."""
        try:
            hostname = urlsplit(f"//{header}").hostname or ""
            return hostname in self._allowed_hosts or ipaddress.ip_address(hostname).is_loopback or not self.is_loopback
        except ValueError:
            return False


def _normalize_origin(origin: str) -> str:
    """Return `origin` as a browser sends it: in lower case, without a default port or a trailing slash."""
    match = re.fullmatch(r"([a-z][a-z0-9+.-]*://(?:[a-z0-9_.-]+|\[[0-9a-f:]+\]))(:[0-9]+)?/?", origin.lower())
    if not match:
        raise UserError(f"--allow-origin must name one origin, such as http://localhost:3000, got {origin!r}")
    has_default_port = (match[1].partition(":")[0], match[2]) in (("http", ":80"), ("https", ":443"))
    return match[1] if has_default_port else match[1] + (match[2] or "")
