"""Serves the application on an address that is safe for it."""

import socket
from ipaddress import ip_address

import structlog
from fastapi import FastAPI

from resilience import settings
from resilience.errors import SetupError

try:
    import uvicorn
except ModuleNotFoundError:
    raise SetupError(
        "serve needs the `api` extra: pip install 'workflow-resilience[api]'"
    ) from None

log = structlog.get_logger("resilience")


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        if not (ip_address(address[0]).is_loopback or settings.current().api.token):
            raise SetupError(
                f"{host} is not a loopback address; set [api] token (RESILIENCE_API__TOKEN) first"
            )
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"can't listen on {host}, port {port}: {error}") from None
    # Connections inherit this. asyncio sets it only on the sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        lifespan="on",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=10,
    )
    _Server(config).run([listener])


class _Server(uvicorn.Server):
    """A uvicorn server that logs where it listens."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started and sockets:
            host, port = sockets[0].getsockname()[:2]
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            log.info("api.started", url=url)
