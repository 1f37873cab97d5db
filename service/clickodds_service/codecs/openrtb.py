"""Decodes an OpenRTB bid request, with optional candidates, and builds its response."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import msgspec

from clickodds.errors import InputError, TooLargeError, offset_error_rows
from clickodds.features.encoder import Encoder
from clickodds.inference.batches import ModelOutputs
from clickodds.inference.scorer import INFERENCE_CHUNK_SIZE
from clickodds.inputs.json_reader import MAX_NESTING
from clickodds.inputs.raw_batch import RawBatch
from clickodds.schema.openrtb.mapping import TIMESTAMP, WRAPPER_KEYS
from clickodds.schema.responses import ImpressionScores, OpenRtbResponse
from clickodds_service.codecs.array_limits import has_long_array
from clickodds_service.codecs.objective import Objective, decode_objective, rank_candidates
from clickodds_service.codecs.probabilities import encode_probabilities
from clickodds_service.codecs.ranking import TopK, ValuePerClick
from clickodds_service.codecs.responses import decode_json, replace_nan_literals
from clickodds_service.codecs.shared_scan import Readers, share_impression_scan, share_row_scan
from clickodds_service.engine.column_union import ColumnUnion
from clickodds_service.engine.request import RequestChunk, RowSource
from clickodds_service.settings import Settings

_MIN_ARRAY_LIMIT = 100_000
"""A low row limit must not reject a long list value."""


class CandidateSet(msgspec.Struct, kw_only=True, gc=False):
    """The keys that a caller may add to a bid request, an impression or the `ext` of either."""

    candidates: list[msgspec.Raw] | None = None
    top_k: TopK | None = None
    value_per_click: ValuePerClick | None = None
    objective: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    """Decoded only where it applies, since an exchange may use this key in its own `ext`."""


class _Extensible(CandidateSet, kw_only=True, gc=False):
    ext: CandidateSet | list[msgspec.Raw] | str | float | bool | None = None

    def find_candidate_set(self) -> CandidateSet | None:
        if self.candidates is not None:
            return self
        if isinstance(self.ext, CandidateSet) and self.ext.candidates is not None:
            return self.ext
        return None


class Impression(_Extensible, gc=False):
    id: str | int


class BidRequest(_Extensible, gc=False):
    """An OpenRTB 2.x bid request, or an envelope with one under `request` or `bid_request`."""

    id: str | int | None = None
    imp: list[Impression] = []
    tmax: float | str | None = None
    request: "BidRequest | str | None" = None
    bid_request: "BidRequest | str | None" = None


_decoder = msgspec.json.Decoder(BidRequest)
_member_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENVELOPE_MEMBERS = frozenset((*_Extensible.__struct_fields__, *WRAPPER_KEYS, TIMESTAMP))


def _unwrap_request(envelope: BidRequest) -> BidRequest:
    for inner in (envelope.request, envelope.bid_request):
        if isinstance(inner, BidRequest) and inner.imp:
            return inner
    return envelope


def _compute_deadline(tmax: float | str | None, received_at: float) -> float:
    """A `tmax` of 0 means no limit, because some serializers cannot omit a number."""
    try:
        milliseconds = float(tmax or 0)
    except ValueError:
        raise InputError("expected a number of milliseconds", field="tmax") from None
    return received_at + milliseconds / 1000 if milliseconds > 0 else math.inf


def _scan_candidates(candidates: Sequence[msgspec.Raw], readers: Readers) -> Iterator[RawBatch]:
    for start in range(0, len(candidates), INFERENCE_CHUNK_SIZE):
        chunk = candidates[start : start + INFERENCE_CHUNK_SIZE]
        with offset_error_rows(start):
            raw_batch = readers.json_reader.read_objects(chunk)
        yield raw_batch


class DecodedBidRequest:
    """A validated bid request. Its rows are each impression's candidates, or the impression."""

    def __init__(self, body: bytes, received_at: float, settings: Settings) -> None:
        max_length = max(settings.max_rows, _MIN_ARRAY_LIMIT)
        if has_long_array(body, max_length, MAX_NESTING):
            raise TooLargeError(
                f"a request may contain at most {settings.max_rows} rows, "
                f"and no list of more than {max_length} items"
            )
        self._body = body = replace_nan_literals(body)  # The kernels scan the same text.
        # The caller forwards an exchange's text and cannot repair its encoding.
        self._envelope = envelope = decode_json(_decoder, body, allow_invalid_utf8=True)
        self._request = request = _unwrap_request(envelope)
        if not request.imp:
            raise InputError("a bid request needs a list of at least one impression", field="imp")
        if request.id is None:
            raise InputError("a bid request needs an id", field="id")
        self._request_id = request.id
        self.deadline = _compute_deadline(request.tmax, received_at)
        default_set = envelope.find_candidate_set() or request.find_candidate_set() or envelope
        self._candidate_sets = [
            impression.find_candidate_set() or default_set for impression in request.imp
        ]
        row_counts = (len(each.candidates or ()) or 1 for each in self._candidate_sets)
        self._row_offsets = [0, *accumulate(row_counts)]
        if self._row_offsets[-1] > settings.max_rows:
            raise TooLargeError(
                f"a request may contain at most {settings.max_rows} rows: "
                "impressions times candidates"
            )
        if default_set.candidates and len(body) * len(request.imp) > settings.max_body_bytes:
            raise TooLargeError(
                "with candidates shared by all impressions, the body size times the impression "
                f"count may be at most {settings.max_body_bytes} bytes"
            )
        self._objectives = self._decode_objectives(settings.max_rows)
        self.required_labels = {label for each in self._objectives if each for label in each}

    def _get_scopes(self, index: int) -> tuple[CandidateSet, ...]:
        """An option that is not set beside the candidates is inherited from outer objects."""
        return self._request.imp[index], self._candidate_sets[index], self._request, self._envelope

    def _decode_objectives(self, max_rows: int) -> list[Objective | None]:
        """Return each impression's objective. A shared one is decoded once."""
        objectives: list[Objective | None] = [None] * len(self._candidate_sets)
        decoded: dict[int, Objective | None] = {}
        for index in range(len(objectives)):
            for scope in self._get_scopes(index):
                if scope.objective and objectives[index] is None:
                    if id(scope) not in decoded:
                        decoded[id(scope)] = decode_objective(scope.objective, max_rows)
                    objectives[index] = decoded[id(scope)]
        return objectives

    def list_extra_members(self) -> list[str]:
        """Return the envelope's keys that are not options. An unwrapped request has none."""
        if self._request is self._envelope:
            return []
        members = decode_json(_member_decoder, self._body, allow_invalid_utf8=True)
        return [name for name in members if name not in _ENVELOPE_MEMBERS]

    def create_row_source(self, union: ColumnUnion | None) -> RowSource:
        body, candidate_sets = msgspec.Raw(self._body), self._candidate_sets
        now = time.time_ns() // 1_000_000
        scan_impressions = share_impression_scan(
            union, lambda readers: [readers.openrtb_reader.read([body], now)]
        )
        candidate_scans: dict[int, Callable[[Encoder], Iterable[RawBatch]]] = {
            id(each): share_row_scan(union, partial(_scan_candidates, each.candidates))
            for each in candidate_sets
            if each.candidates
        }

        def read_chunks(encoder: Encoder) -> Iterator[RequestChunk]:
            try:
                (impressions,) = scan_impressions(encoder)
            except InputError as error:
                error.row = None
                raise
            if len(impressions.raw_batch) != len(candidate_sets):
                raise InputError("the body has more than one list of impressions", field="imp")
            if not candidate_scans:
                yield impressions.select_rows(slice(None)), None
                return
            scanned: dict[int, list[RawBatch]] = {}
            for index, key in enumerate(map(id, candidate_sets)):
                if key not in candidate_scans:
                    yield impressions.select_rows(slice(index, index + 1)), None
                    continue
                if key not in scanned:
                    with offset_error_rows(self._row_offsets[index]):
                        scanned[key] = list(candidate_scans[key](encoder))
                context = impressions.get_context(index)
                yield from ((raw_batch, context) for raw_batch in scanned[key])

        return read_chunks

    def locate_error(self, error: InputError) -> InputError:
        """Name the impression of `error.row`, and make the row an index into its candidates."""
        if error.row is None:
            return error
        index = bisect_right(self._row_offsets, error.row) - 1
        has_candidates = self._candidate_sets[index].candidates
        row = error.row - self._row_offsets[index] if has_candidates else None
        return InputError(f"{error.message} (imp[{index}])", row=row, field=error.field)

    def build_response(
        self, outputs: ModelOutputs, version: str, labels: Sequence[str]
    ) -> OpenRtbResponse:
        results, has_candidates = [], any(each.candidates for each in self._candidate_sets)
        for index, impression in enumerate(self._request.imp):
            scores = outputs[self._row_offsets[index] : self._row_offsets[index + 1]]
            probabilities, targets = encode_probabilities(scores, labels)
            result = ImpressionScores(
                id=impression.id, probabilities=probabilities, order=[0], targets=targets
            )
            candidate_set = self._candidate_sets[index]
            scopes, objective = self._get_scopes(index), self._objectives[index]
            values = (scope.value_per_click for scope in scopes)
            value_per_click = next((value for value in values if value is not None), None)
            if not candidate_set.candidates:
                result.probability = result.probabilities[0]
                if has_candidates and isinstance(value_per_click, list):
                    value_per_click = None  # The values are for other impressions' candidates.
                if has_candidates and any(
                    isinstance(each, list) for each in (objective or {}).values()
                ):
                    value_per_click = objective = None
            if candidate_set.candidates or objective or value_per_click is not None:
                top_k = next((scope.top_k for scope in scopes if scope.top_k), None)
                result.ecpm, result.order = rank_candidates(
                    scores, labels, value_per_click, objective, top_k
                )
            results.append(result)
        return OpenRtbResponse(self._request_id, results, version)
