"""Errors. Each is a ``TierStoreError`` and also the built-in that a caller would expect."""


class TierStoreError(Exception):
    """Base class of every error that tierstore raises on purpose."""


class InvalidValueError(TierStoreError, ValueError):
    """An argument has the right type and a wrong value or shape."""


class InvalidTypeError(TierStoreError, TypeError):
    """An argument has the wrong type."""


class IdOutOfRangeError(TierStoreError, IndexError):
    """An id is negative or past the end of its table."""


class UnknownKeyError(IdOutOfRangeError, KeyError):
    """A keyed table does not have a key."""

    __str__ = Exception.__str__  # KeyError would print the sentence in quotes


class UnknownNameError(TierStoreError, KeyError, ValueError):
    """No table, policy, column or preset has this name."""

    def __str__(self) -> str:
        # KeyError would print the sentence in quotes.
        return Exception.__str__(self)


class RefusedRowError(InvalidValueError):
    """A row cannot be stored. The store adds the table's name."""


class CapacityError(TierStoreError, MemoryError, ValueError):
    """The tiers, or the memory behind them, cannot hold what was asked."""


class TierUnavailableError(TierStoreError, ValueError):
    """A node or device is missing, forbidden or taken."""


class UnsupportedError(TierStoreError, RuntimeError, ValueError):
    """The request is well formed, but cannot be honoured in this state or configuration."""


class StoreClosedError(UnsupportedError):
    """The store was used after ``close``."""


class PolicyError(TierStoreError, ValueError):
    """A policy gave an answer that the engine cannot carry out."""


class FileFormatError(TierStoreError, ValueError):
    """A file is malformed, truncated, corrupted or of a newer version."""


class MissingFileError(TierStoreError, FileNotFoundError):
    """A path that should be read does not exist."""


class MissingExtraError(TierStoreError, ImportError):
    """An optional dependency is not installed."""
