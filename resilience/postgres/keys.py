"""Advisory lock keys."""

from dataclasses import dataclass
from hashlib import blake2b


@dataclass(frozen=True)
class PrivateKey:
    """A key made from a job's input. Logs and errors show only its template."""

    text: str
    template: str
    as_written: str | None = None
    """The key with its values spelled as they were sent, which is the lock that 0.1.0 takes."""

    def __repr__(self) -> str:
        return repr(self.template)


LockKey = str | int | tuple[int, int] | PrivateKey


def spellings(key: LockKey) -> list[LockKey]:
    """Each lock that must be taken to hold `key`."""
    if isinstance(key, PrivateKey) and key.as_written not in (None, key.text):
        return [key, PrivateKey(key.as_written or "", key.template)]
    return [key]


def shown(key: LockKey) -> object:
    return key.template if isinstance(key, PrivateKey) else key


def as_arguments(key: LockKey) -> str:
    """The key as the arguments of PostgreSQL's lock functions.

    The hash is a stored format: workers of two releases must agree on it.
    """
    if isinstance(key, PrivateKey):
        key = key.text
    if isinstance(key, str):
        digest = blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
        return _integer(int.from_bytes(digest, signed=True), 8)
    if isinstance(key, tuple) and len(key) == 2:
        return f"{_integer(key[0], 4)}, {_integer(key[1], 4)}"
    return _integer(key, 8)


def _integer(number: object, size: int) -> str:
    if not isinstance(number, int) or isinstance(number, bool):
        raise TypeError(
            f"a lock key is a string, an int or a pair of ints, not {type(number).__name__}"
        )
    bits = 8 * size
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise ValueError(f"this lock key does not fit in {bits} signed bits; pass it as a string")
    return f"'{number:d}'::int{size}"
