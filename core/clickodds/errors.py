"""Exceptions with user-facing messages. Each class has an HTTP status code."""

from collections.abc import Iterator
from contextlib import contextmanager


class ClickoddsError(Exception):
    status = 500


class InputError(ClickoddsError, ValueError):
    """The caller's data or settings are invalid. `row` is a zero-based index."""

    status = 422

    def __init__(self, message: str, *, row: int | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.row = row
        self.field = field

    def __str__(self) -> str:
        location = [] if self.row is None else [f"row {self.row}"]
        if self.field is not None:
            location.append(f"field {self.field!r}")
        return f"{', '.join(location)}: {self.message}" if location else self.message


class MalformedError(InputError):
    status = 400


class TooLargeError(InputError):
    status = 413


class UnauthorizedError(ClickoddsError):
    status = 401


class NotFoundError(ClickoddsError):
    status = 404


class ConflictError(ClickoddsError):
    """The request is valid but conflicts with the current state."""

    status = 409


class BundleError(ConflictError):
    """A bundle is incomplete or corrupt, or does not reproduce its sample scores."""


class UnavailableError(ClickoddsError):
    """A correct response cannot be produced in time. A retry may succeed."""

    status = 503


@contextmanager
def offset_error_rows(row_offset: int) -> Iterator[None]:
    """Add `row_offset` to the `row` of an InputError raised while processing one chunk."""
    try:
        yield
    except InputError as error:
        if error.row is not None:
            error.row += row_offset
        raise
