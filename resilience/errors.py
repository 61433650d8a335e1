"""The exceptions that users raise and catch."""


class Transient(Exception):
    """Raise or subclass this for a fault that another attempt may get past."""


class Permanent(Exception):
    """Raise or subclass this to fail at once, whatever the cause was."""


class SettingsError(Permanent, ValueError):
    """A setting is wrong. The message says where, which, and how to mend it."""


class SetupError(Permanent):
    """Something that the program needs is missing or unfit, and a person has to mend it."""


class LockTimeout(Transient):
    """Somebody else held the lock for the whole timeout."""


class LockLost(Transient):
    """The lock's connection broke, so somebody else may hold the lock now."""
