"""Decodes the body of the outcomes route."""

import time
import uuid
from itertools import pairwise
from typing import Annotated, Any

import msgspec
import numpy as np

from clickodds.arrays import BoolArray, ByteArray, HashArray, Int64Array
from clickodds.errors import InputError, TooLargeError
from clickodds.inference.scorer import INFERENCE_CHUNK_SIZE
from clickodds.kernels.hashing import pad_buffer
from clickodds.schema.log_columns import REQUEST_ID
from clickodds_service.codecs.array_limits import validate_array_length
from clickodds_service.codecs.responses import decode_json
from clickodds_service.engine.loaded_model import LoadedModel
from clickodds_service.outcomes.messages import (
    NO_LABEL,
    SIGNAL_DTYPE,
    OutcomeBatch,
    compute_label_id,
)
from clickodds_service.outcomes.rows.block import RowBlock
from clickodds_service.outcomes.rows.kernels import MAX_RECORD_BYTES, RecordArray, hash_request_ids
from clickodds_service.outcomes.rows.packer import SEPARATE_REQUESTS, RowFormat, RowPacker

MAX_OUTCOMES = 100_000
_NO_PROBABILITIES = np.empty(0, np.float32)
RequestId = Annotated[str, msgspec.Meta(max_length=1024)] | int
LabelValue = bool | float | None
_Outcome = dict[str, msgspec.Raw]
"""Not a struct, because a label may have any name."""
_FIELDS = "fields"
_NULL = msgspec.Raw(b"null")


class OutcomesRequest(msgspec.Struct, forbid_unknown_fields=True):
    outcomes: msgspec.Raw


_request_decoder = msgspec.json.Decoder(OutcomesRequest)
_outcomes_decoder = msgspec.json.Decoder(list[_Outcome])
_ids_decoder = msgspec.json.Decoder(list[RequestId | None])
_labels_decoder = msgspec.json.Decoder(list[LabelValue])


def _decode_objects(body: bytes, labels: tuple[str, ...]) -> list[_Outcome]:
    array = bytes(decode_json(_request_decoder, body).outcomes)
    validate_array_length(array, "outcomes", MAX_OUTCOMES)
    outcomes, known_names = decode_json(_outcomes_decoder, array), (REQUEST_ID, _FIELDS, *labels)
    if unknown_names := set().union(*outcomes).difference(known_names):
        name = min(unknown_names)
        row = next(index for index, outcome in enumerate(outcomes) if name in outcome)
        message = f"unknown key; expected {', '.join(known_names)}"
        raise InputError(message, row=row, field=name[:128])
    return outcomes


def _decode_column(
    outcomes: list[_Outcome], name: str, decoder: msgspec.json.Decoder[list[Any]]
) -> list[Any]:
    try:
        return decode_json(
            decoder, b"[%b]" % b",".join([each.get(name, _NULL) for each in outcomes])
        )
    except InputError as error:
        error.field = name
        raise


def _read_request_ids(outcomes: list[_Outcome], field_indices: list[int]) -> list[bytes]:
    """An outcome with `fields` and no id gets a random one. Any other missing id is empty."""
    ids = _decode_column(outcomes, REQUEST_ID, _ids_decoder)
    for index in field_indices:
        if ids[index] is None:
            ids[index] = uuid.uuid4().hex
    return [b"" if each is None else str(each).encode() for each in ids]


def _read_positives(outcomes: list[_Outcome], label: str) -> BoolArray:
    values = np.array(
        [each or 0 for each in _decode_column(outcomes, label, _labels_decoder)], np.float64
    )
    is_positive: BoolArray = values == 1
    if np.count_nonzero(values) > np.count_nonzero(is_positive):
        row = int((values != is_positive).argmax())
        raise InputError(f"expected 0, 1, true or false, got {values[row]:g}", row=row, field=label)
    return is_positive


def _build_signals(
    keys: HashArray, positives: dict[str, BoolArray], received_time: float
) -> RecordArray:
    is_positive = np.array(list(positives.values()))
    serials, columns = np.nonzero(np.vstack([is_positive, ~is_positive.any(axis=0)]).T)
    signals = np.empty(len(serials), SIGNAL_DTYPE)
    signals["key"], signals["time"], signals["serial"] = keys[serials], received_time, serials
    signals["label"] = np.array([*map(compute_label_id, positives), NO_LABEL])[columns]
    return signals


def _pack_fields(
    outcomes: list[_Outcome],
    ids: list[bytes],
    indices: list[int],
    model: LoadedModel,
    row_format: RowFormat,
    now: float,
) -> RowBlock:
    """Validate the `fields` of the outcomes at `indices` as a scoring route does, and pack them."""
    packer = RowPacker()
    for start in range(0, len(indices), INFERENCE_CHUNK_SIZE):
        chunk = indices[start : start + INFERENCE_CHUNK_SIZE]
        rows = [outcomes[index][_FIELDS] for index in chunk]
        try:
            model.scorer.encode(model.encoder.json_reader.read_objects(rows))
            batch = row_format.encoder.json_reader.read_objects(rows)
        except InputError as error:
            error.row = None if error.row is None else chunk[error.row]
            raise
        id_data, id_offsets = _join_request_ids([ids[index] for index in chunk])
        batch.spans[:, 0, 0] = len(batch.data) + id_offsets[:-1]
        batch.spans[:, 0, 1] = len(batch.data) + id_offsets[1:]
        batch.data = np.concatenate([batch.data, id_data])
        if packer.add_rows(row_format, batch, None, _NO_PROBABILITIES, now, SEPARATE_REQUESTS):
            raise TooLargeError(f"an outcome's fields may have at most {MAX_RECORD_BYTES} bytes")
    return RowBlock.concatenate(packer.pop_blocks())


def _join_request_ids(ids: list[bytes]) -> tuple[ByteArray, Int64Array]:
    return pad_buffer(b"".join(ids)), np.array([0, *map(len, ids)]).cumsum()


def decode_outcomes(
    body: bytes, labels: tuple[str, ...], model: LoadedModel, row_format: RowFormat
) -> tuple[OutcomeBatch, int]:
    """Validate all outcomes, and return them with their count. `model` is the live version."""
    outcomes = _decode_objects(body, labels)
    indices = [index for index, each in enumerate(outcomes) if each.get(_FIELDS, _NULL) != _NULL]
    ids, keys = _read_request_ids(outcomes, indices), np.empty(len(outcomes), np.uint64)
    hash_request_ids(*_join_request_ids(ids), keys)
    if not keys.all():
        message = "expected an id, got a missing value"
        raise InputError(message, row=int(keys.argmin()), field=REQUEST_ID)
    positives = {label: _read_positives(outcomes, label) for label in labels}
    if model.manifest.funnel:  # A positive implies the stages before it.
        for earlier, later in reversed(list(pairwise(model.labels))):
            positives[earlier] |= positives[later]
    now, block = time.time(), RowBlock()
    if indices:
        block = _pack_fields(outcomes, ids, indices, model, row_format, now)
    return OutcomeBatch(_build_signals(keys, positives, now), block), len(outcomes)
