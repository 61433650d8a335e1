"""Errors of sockets and TLS, and of the HTTP and Redis clients that wrap them."""

import errno
import re
import socket

from resilience.policy.faults.reading import (
    attribute,
    is_a,
    is_a_librarys,
    is_about_a_connection,
    look_up,
    message,
    wrapped,
)

# A name that is unknown counts too: a container's name vanishes while it restarts.
_TRANSIENT_LOOKUPS = {
    getattr(socket, name, None) for name in ("EAI_AGAIN", "EAI_NONAME", "EAI_NODATA", "EAI_FAIL")
} - {None}

_TRANSIENT_ERRNOS = {
    errno.EADDRNOTAVAIL,  # the ephemeral ports have run out
    errno.ECONNABORTED,
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOTCONN,
    errno.EPIPE,
    errno.ETIMEDOUT,
}
_PERMANENT_ERRNOS = {errno.EADDRINUSE, errno.EMFILE, errno.ENFILE, errno.ENOSPC}

# These hold whatever caused the error.
_VERDICTS = {
    "aiohttp.ContentEncodingError": False,
    "aiohttp.ServerFingerprintMismatch": False,
    "asyncio.IncompleteReadError": True,
    "builtins.ConnectionError": True,
    "builtins.PermissionError": False,
    "builtins.TimeoutError": True,
    "http.IncompleteRead": True,
    "httpcore.TimeoutException": True,
    "httpx.TimeoutException": True,
    "redis.AuthenticationError": False,
    "redis.AuthorizationError": False,
    "redis.BusyLoadingError": True,
    "redis.ClusterDownError": True,
    "redis.ReadOnlyError": True,
    "redis.TimeoutError": True,
    "redis.TryAgainError": True,
    "ssl.SSLCertVerificationError": False,
    "ssl.SSLEOFError": True,
    "ssl.SSLSyscallError": True,
    "ssl.SSLZeroReturnError": True,
    "urllib.ContentTooShortError": True,
}

# These hold only when the cause says nothing: a connect error may wrap a bad certificate.
_PRESUMPTIONS = {
    "aiohttp.ClientConnectionError": True,
    "aiohttp.ClientPayloadError": True,
    "aiohttp.ClientSSLError": False,
    "httpcore.NetworkError": True,
    "httpcore.RemoteProtocolError": True,
    "httpx.NetworkError": True,
    "httpx.RemoteProtocolError": True,
    "redis.ConnectionError": True,
    "requests.ChunkedEncodingError": True,
    "requests.ConnectionError": True,
    "requests.ProxyError": False,
    "requests.SSLError": False,
    "requests.Timeout": True,
    "ssl.SSLError": False,
    "ssl.SSLWantReadError": None,
    "ssl.SSLWantWriteError": None,
    "urllib3.EmptyPoolError": True,
    "urllib3.ProtocolError": True,
    "urllib3.TimeoutError": True,
}


def classify(error: BaseException) -> bool | None:
    if (verdict := look_up(error, _VERDICTS)) is not None:
        return verdict
    if isinstance(error, socket.gaierror):
        return error.errno in _TRANSIENT_LOOKUPS
    # Some builds of Python report a cut TLS connection as a plain SSLError.
    if is_a(error, "ssl.SSLError") and attribute(error, "reason") == "UNEXPECTED_EOF_WHILE_READING":
        return True
    if isinstance(error, OSError):
        numbers = _errnos(error)
        if numbers & _TRANSIENT_ERRNOS:
            return True
        if numbers & _PERMANENT_ERRNOS:
            return False
    return None


def classify_wrapper(error: BaseException) -> bool | None:
    """The verdict on a wrapper whose contents can't tell."""
    if (verdict := look_up(error, _PRESUMPTIONS)) is not None or not is_about_a_connection(error):
        return verdict
    # One that holds an error which is no socket's, such as a bad URL, is not about the network.
    return True if is_a_librarys(error) and not any(map(_is_a_mistake, wrapped(error))) else None


def _is_a_mistake(error: BaseException) -> bool:
    is_about_io = isinstance(error, OSError | EOFError) and not isinstance(error, ValueError)
    return not (is_about_io or is_about_a_connection(error))


def _errnos(error: OSError) -> set[int | None]:
    # When all of a host's addresses fail, asyncio keeps nothing of the errors but their text.
    if error.errno is None and (text := message(error)).startswith("Multiple exceptions: "):
        return {int(number) for number in re.findall(r"\[Errno (\d+)\]", text)}
    return {error.errno}
