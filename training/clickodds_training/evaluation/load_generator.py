"""Converting a log's rows to requests, and sending them at a given rate and concurrency."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from threading import Event

import pydantic

from clickodds.client.http_client import Client, UnreachableError
from clickodds.errors import ClickoddsError
from clickodds.schema.base import FrozenModel
from clickodds.schema.openrtb.mapping import IMPRESSION_ID
from clickodds.schema.responses import BatchResponse, ImpressionScores
from clickodds_training.evaluation.passthrough import select_passthrough_columns
from clickodds_training.io.files import InputFile
from clickodds_training.io.formats.openrtb import read_bid_requests
from clickodds_training.io.log_reader import LogReader, TableBatch
from clickodds_training.io.normalization import ColumnRole

RowScores = list[list[float]]
"""For each row, the probability of each target."""


class ReplayOptions(FrozenModel):
    """The fields are named after the options of `clickodds replay`."""

    rows: pydantic.PositiveInt = 10_000
    seconds: pydantic.PositiveFloat = 60
    batch: int = pydantic.Field(default=1, ge=1, le=100_000)
    connections: int = pydantic.Field(default=1, ge=1, le=64)
    rate: pydantic.PositiveFloat | None = None
    """Requests per second. With None, each connection sends as soon as it has a response."""
    tolerance: float = pydantic.Field(default=1e-5, ge=0)


@dataclass(frozen=True)
class ReplayRequest:
    first_row: int
    location: str
    """The file and the row or line number."""
    send: Callable[[Client], tuple[RowScores, str]]
    """Returns the probabilities and the version that computed them."""


@dataclass(frozen=True)
class ReplayResponse:
    first_row: int
    location: str
    latency_seconds: float
    probabilities: RowScores
    version: str

    @property
    def end_row(self) -> int:
        return self.first_row + len(self.probabilities)


def _transpose_scores(response: BatchResponse | ImpressionScores) -> RowScores:
    columns = response.targets.values() if response.targets else [response.probabilities]
    return [list(row) for row in zip(*columns, strict=True)]


def _send_rows(rows: list[dict[str, str]], client: Client) -> tuple[RowScores, str]:
    if len(rows) == 1:
        prediction = client.predict(rows[0])
        scores = prediction.targets.values() if prediction.targets else [prediction.probability]
        return [list(scores)], prediction.version
    response = client.batch(rows)
    return _transpose_scores(response), response.version


def _send_bid_request(
    line: bytes, impression_ids: list[str], client: Client
) -> tuple[RowScores, str]:
    """If a line identifies the shown impression, the log has a row for that impression only."""
    response = client.openrtb(line)
    impressions = response.imp
    if len(impressions) != len(impression_ids):
        impressions = [each for each in impressions if str(each.id).strip() in impression_ids]
    return [_transpose_scores(impression)[0] for impression in impressions], response.version


def _build_row_requests(
    batch: TableBatch, row_offset: int, options: ReplayOptions
) -> Iterator[ReplayRequest]:
    # All columns are sent, since a canary may read columns that the live version does not.
    row_count = min(len(batch), options.rows - row_offset)
    columns = batch.passthrough[:row_count].to_pydict() | batch.table[:row_count].to_pydict()
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for start in range(0, row_count, options.batch):
        location = f"{batch.source.name}, {batch.source.row_unit} {batch.row_numbers[start]}"
        send = partial(_send_rows, rows[start : start + options.batch])
        yield ReplayRequest(row_offset + start, location, send)


def _read_numbered_lines(file: InputFile) -> Iterator[tuple[int, bytes]]:
    for lines, line_numbers in read_bid_requests(file):
        yield from zip(line_numbers.tolist(), map(bytes, lines), strict=True)


def build_requests(
    log: LogReader, roles: Mapping[str, ColumnRole], options: ReplayOptions
) -> Iterator[ReplayRequest]:
    """Yield requests for the first `options.rows` rows. Bid requests are sent as logged."""
    row_offset, source = 0, None
    for batch in log.read_batches(roles, select_passthrough_columns(log, None)):
        if batch.source.openrtb is None:
            yield from _build_row_requests(batch, row_offset, options)
        else:
            if batch.source is not source:
                source = batch.source
                lines = _read_numbered_lines(InputFile(Path(source.name), log.parse_options))
            start, impression_ids = 0, batch.passthrough[IMPRESSION_ID].to_pylist()
            for line_number, rows in groupby(batch.row_numbers.tolist()):
                if row_offset + start >= options.rows:
                    return
                line = next(text for number, text in lines if number == line_number)
                end = start + len(list(rows))
                send = partial(_send_bid_request, line, impression_ids[start:end])
                yield ReplayRequest(row_offset + start, f"{source.name}, line {line_number}", send)
                start = end
        if (row_offset := row_offset + len(batch)) >= options.rows:
            return


def send_requests(
    client: Client, requests: list[ReplayRequest], options: ReplayOptions
) -> tuple[list[ReplayResponse], Counter[str], float]:
    """Return the responses, the count of each error message, and the elapsed seconds."""
    responses: list[ReplayResponse] = []
    error_messages: list[str] = []
    pending, stop_event, start_time = enumerate(requests), Event(), time.perf_counter()

    def run_worker() -> None:
        for index, request in pending:
            # At a fixed rate, latency counts from the scheduled time: no coordinated omission.
            send_time = start_time + index / options.rate if options.rate else time.perf_counter()
            if max(send_time, time.perf_counter()) - start_time > options.seconds:
                return
            if stop_event.wait(max(send_time - time.perf_counter(), 0)):
                return
            try:
                result = request.send(client)
            except ClickoddsError as error:
                error_messages.append(f"{error.status} {error}")
                if isinstance(error, UnreachableError):
                    return
            else:
                latency = time.perf_counter() - send_time
                responses.append(
                    ReplayResponse(request.first_row, request.location, latency, *result)
                )

    with ThreadPoolExecutor(options.connections) as pool:
        try:
            for future in [pool.submit(run_worker) for _ in range(options.connections)]:
                future.result()
        finally:
            stop_event.set()  # Also stops the workers on KeyboardInterrupt.
    return responses, Counter(error_messages), time.perf_counter() - start_time
