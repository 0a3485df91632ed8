"""The exceptions and warnings that a store raises."""


class CorruptStoreError(OSError):
    """A file of a store is missing, truncated or changed. The message names the file."""


class ConflictError(RuntimeError):
    """A write published nothing, because it could have dropped or duplicated rows.

    Usually another writer has published a version first. The store is intact, and the message says
    which version is in the way.
    """


class ExpiredVersionError(FileNotFoundError):
    """A vacuum has removed the version that was being opened or read. Open a later one."""


class NoVersionError(FileNotFoundError):
    """The store exists, but no write to it has finished."""


class NewerFormatError(ValueError):
    """A manifest uses a format version, a kind or a codec that this release does not know."""


class ClampingWarning(UserWarning):
    """Some values were outside a codec's range, and were stored as the nearest value inside it."""
