"""What can go wrong in a store."""


class CorruptStoreError(OSError):
    """A file of a store is missing, cut short or changed. The message names it."""


class ConflictError(RuntimeError):
    """Another writer published a version first. The store holds that version, whole."""


class ExpiredVersionError(FileNotFoundError):
    """A vacuum has removed this version."""


class NoVersionError(FileNotFoundError):
    """No write to this store has finished."""


class NewerFormatError(ValueError):
    """A manifest uses something that this release does not know."""


class ClampingWarning(UserWarning):
    """Values lay outside a codec's range, and got the nearest code. The message counts them."""
