"""Loopback ports that stay ours while the server on them is down."""

import random
import socket
from itertools import chain

from resilience.errors import SetupError
from resilience.testing.files import keep_from_forks

LOOPBACK = "127.0.0.1"

# Below the range that kernels give to outgoing connections, which could take a port mid-restart.
_CANDIDATES = range(20_000, 32_000)


class Port:
    """A free TCP port, which no other `Port` in any process gets until this one is closed.

    The claim is a UDP socket with the same number: it leaves TCP alone, and dies with its owner.
    """

    def __init__(self, *preferred: int | None) -> None:
        for number in chain(filter(None, preferred), random.SystemRandom().sample(_CANDIDATES, 99)):
            self._claim = keep_from_forks(socket.socket(type=socket.SOCK_DGRAM))
            try:
                self._claim.bind((LOOPBACK, number))
                socket.create_server((LOOPBACK, number)).close()
            except OSError:
                self._claim.close()
            else:
                self.number = number
                return
        raise SetupError(f"Found no free port on {LOOPBACK}.")

    def close(self) -> None:
        self._claim.close()
