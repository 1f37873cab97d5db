"""Caches the scan of a request's JSON, so that all its consumers reuse one result."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Generic, TypeVar

from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.inputs.openrtb.reader import ImpressionBatch
from clickodds.inputs.raw_batch import RawBatch
from clickodds_service.engine.column_union import ColumnUnion, Projection

Chunk = TypeVar("Chunk", RawBatch, ImpressionBatch)
Readers = Encoder | ColumnUnion
"""Both have a `json_reader` and an `openrtb_reader`."""


class _SharedScan(Generic[Chunk]):
    """Scans lazily for the union's columns and projects the cached chunks for each consumer.

    Errors are deferred. If the shared scan fails, each consumer scans for its own columns, so an
    invalid value fails only the consumers that read its column.
    """

    def __init__(
        self,
        union: ColumnUnion,
        scan: Callable[[Readers], Iterable[Chunk]],
        project: Callable[[Projection, Chunk], Chunk],
    ) -> None:
        self._union = union
        self._scan: Callable[[Readers], Iterable[Chunk]] = scan
        self._project: Callable[[Projection, Chunk], Chunk] = project
        self._remaining: Iterator[Chunk] | None = None
        self._chunks: list[Chunk] = []
        self._has_failed = False

    def __call__(self, encoder: Encoder) -> Iterator[Chunk]:
        projection = self._union.projections.get(encoder)
        if projection is None:  # The deployment changed after the request was decoded.
            yield from self._scan(encoder)
            return
        for index in count():
            if index == len(self._chunks) and not self._scan_next_chunk():
                if self._has_failed:
                    yield from islice(self._scan(encoder), index, None)
                return
            yield self._project(projection, self._chunks[index])

    def _scan_next_chunk(self) -> bool:
        if self._has_failed:
            return False
        try:
            self._remaining = self._remaining or iter(self._scan(self._union))
            chunk = next(self._remaining, None)
        except InputError:
            self._has_failed = True
            return False
        if chunk is None:
            return False
        if isinstance(chunk, RawBatch):  # Do not retain the worst-case buffer behind this view.
            chunk.unknown_columns = chunk.unknown_columns.copy()
        self._chunks.append(chunk)
        return True


def share_row_scan(
    union: ColumnUnion | None, scan: Callable[[Readers], Iterable[RawBatch]]
) -> Callable[[Encoder], Iterable[RawBatch]]:
    """Wrap a scan of JSON rows so that it runs once. Without a union there is only one consumer."""
    return scan if union is None else _SharedScan(union, scan, Projection.project_rows)


def share_impression_scan(
    union: ColumnUnion | None, scan: Callable[[Readers], Iterable[ImpressionBatch]]
) -> Callable[[Encoder], Iterable[ImpressionBatch]]:
    """Like `share_row_scan`, for a bid request. Shared only by encoders with the same mapping."""
    if union is None:
        return scan
    shared_scan = _SharedScan(union, scan, Projection.project_impressions)
    return lambda encoder: (shared_scan if encoder in union.openrtb_encoders else scan)(encoder)
