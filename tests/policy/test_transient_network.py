import asyncio
import socket
import socketserver
import ssl
import struct
import threading
import urllib.request
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import aiohttp
import httpx
import pytest
import redis
import requests
import trustme
from redis.backoff import NoBackoff
from redis.retry import Retry

from resilience.policy.faults import is_database_error, is_transient, retry_after

TLS = ssl.create_default_context()


def with_urllib(url, timeout):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TLS)
    urllib.request.build_opener(*handlers).open(url, timeout=timeout).read()


def with_requests(url, timeout):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, timeout=timeout).raise_for_status()


def with_httpx(url, timeout):
    with httpx.Client(verify=TLS, trust_env=False, follow_redirects=True) as client:
        client.get(url, timeout=timeout).raise_for_status()


def with_async_httpx(url, timeout):
    async def get():
        async with httpx.AsyncClient(verify=TLS, trust_env=False, follow_redirects=True) as client:
            (await client.get(url, timeout=timeout)).raise_for_status()

    asyncio.run(get())


def with_aiohttp(url, timeout):
    async def get():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session:
            await (await session.get(url, raise_for_status=True)).read()

    asyncio.run(get())


@pytest.fixture(params=[with_urllib, with_requests, with_httpx, with_async_httpx, with_aiohttp])
def error_from(request):
    def get(address, scheme="http", timeout=10):
        with pytest.raises(Exception) as caught:
            request.param(f"{scheme}://{address}/", timeout)
        return caught.value

    return get


@pytest.fixture
def serve():
    """Start a loopback server that hands each connection to `behave`, and give its address."""

    def start(behave):
        def handle(connection, *_):
            with suppress(OSError):
                behave(connection)

        server = cleanup.enter_context(socketserver.TCPServer(("127.0.0.1", 0), handle))
        threading.Thread(target=server.serve_forever, args=[0.002], daemon=True).start()
        cleanup.callback(server.shutdown)
        return f"127.0.0.1:{server.server_address[1]}"

    with ExitStack() as cleanup:
        yield start


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def reply(data):
    def behave(connection):
        connection.recv(65536)
        connection.sendall(data)

    return behave


def respond(status, header="Server: mock", body=""):
    return reply(f"HTTP/1.1 {status} X\r\nConnection: close\r\n{header}\r\n\r\n{body}".encode())


def reset(connection):
    connection.recv(65536)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def untrusted_tls(connection):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    context.wrap_socket(connection, server_side=True).close()


def resolve_with(monkeypatch, answer):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: answer())


def test_a_refused_connection_is_transient(error_from, closed_port):
    error = error_from(f"127.0.0.1:{closed_port}")
    assert is_transient(error)
    assert not is_database_error(error)


async def test_a_host_that_refuses_on_all_its_addresses_is_transient(monkeypatch):
    with socket.socket() as first, socket.socket() as second:
        for reserved in first, second:
            reserved.bind(("127.0.0.1", 0))
        found = [(s.family, s.type, 0, "", s.getsockname()) for s in (first, second)]
        resolve_with(monkeypatch, lambda: found)
        with pytest.raises(OSError, match="Multiple exceptions") as caught:
            await asyncio.open_connection("service.invalid", 80)
    assert is_transient(caught.value)


def test_a_timeout_is_transient(error_from):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert is_transient(error_from(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.05))


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("behave", [reset, reply(b"")], ids=["reset", "eof"])
def test_a_cut_connection_is_transient(error_from, serve, behave, scheme):
    assert is_transient(error_from(serve(behave), scheme))


@pytest.mark.parametrize("header", ["Content-Length: 100", "Transfer-Encoding: chunked"])
def test_a_truncated_body_is_transient(error_from, serve, header):
    assert is_transient(error_from(serve(respond(200, header, "ff\r\nshort"))))


@pytest.mark.parametrize("behave", [untrusted_tls, respond(400)], ids=["untrusted", "plain"])
def test_tls_that_cannot_work_is_permanent(error_from, serve, behave):
    assert not is_transient(error_from(serve(behave), "https"))


@pytest.mark.parametrize(
    ("code", "transient"),
    [(socket.EAI_AGAIN, True), (socket.EAI_NONAME, True), (socket.EAI_SERVICE, False)],
)
def test_a_failed_lookup_is_transient_unless_the_request_was_wrong(
    error_from, monkeypatch, code, transient
):
    def fail():
        raise socket.gaierror(code, "simulated")

    resolve_with(monkeypatch, fail)
    assert is_transient(error_from("service.invalid")) is transient


def test_the_status_decides(error_from, serve):
    transient = [408, 429, 500, 502, 503, 504]
    statuses = [*transient, 400, 401, 403, 404, 409, 422, 501]
    assert [s for s in statuses if is_transient(error_from(serve(respond(s))))] == transient


def test_a_bad_url_is_permanent(error_from, closed_port):
    assert not is_transient(error_from(f"127.0.0.1:{closed_port}", "htp"))


def test_a_redirect_loop_is_permanent(error_from, serve):
    assert not is_transient(error_from(serve(respond(302, "Location: /"))))


def test_retry_after_is_found_under_the_applications_error(error_from, serve):
    error = RuntimeError()
    error.__cause__ = error_from(serve(respond(429, "retry-after: 7")))
    assert retry_after(error) == 7


def busy(header):
    response = httpx.Response(503, headers={"Retry-After": header})
    return httpx.HTTPStatusError("busy", request=None, response=response)


def test_retry_after_may_be_a_date():
    moment = datetime.now(UTC) + timedelta(hours=1)
    for header in format_datetime(moment, usegmt=True), moment.ctime():
        assert retry_after(busy(header)) == pytest.approx(3600, abs=30)


@pytest.mark.parametrize(
    "header", ["", "soon", "-1", "nan", "inf", "9" * 400, "Mon, 01 Jan 2001 00:00:00 GMT"]
)
def test_a_useless_retry_after_counts_as_absent(header):
    assert retry_after(busy(header)) is None


def redis_error(address=None, **options):
    if address:
        options["host"], options["port"] = address.split(":")
    no_retry = Retry(NoBackoff(), 0)
    with (
        redis.Redis(retry=no_retry, protocol=2, driver_info=None, **options) as client,
        pytest.raises(redis.RedisError) as caught,
    ):
        client.get("key")
    return caught.value


def test_an_unreachable_redis_is_transient(serve, closed_port, tmp_path):
    assert is_transient(redis_error(f"127.0.0.1:{closed_port}"))
    assert is_transient(redis_error(unix_socket_path=str(tmp_path / "missing")))
    assert is_transient(redis_error(serve(reset)))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert is_transient(redis_error(address, socket_timeout=0.05))


def test_a_redis_with_a_bad_certificate_is_permanent(serve):
    assert not is_transient(redis_error(serve(untrusted_tls), ssl=True))


@pytest.mark.parametrize(
    ("code", "transient"),
    [
        *((code, True) for code in ["LOADING", "READONLY", "TRYAGAIN", "CLUSTERDOWN"]),
        *((code, False) for code in ["WRONGPASS", "NOAUTH", "WRONGTYPE", "OOM"]),
    ],
)
def test_a_redis_reply_is_transient_if_the_server_is_not_ready(serve, code, transient):
    error = redis_error(serve(reply(f"-{code} simulated\r\n".encode())))
    assert is_transient(error) is transient
