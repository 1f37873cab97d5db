"""In-process inference."""

import os
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, compress
from typing import Any, Self, TypeVar

from clickodds.arrays import Float32Array
from clickodds.artifacts.bundle import Bundle
from clickodds.errors import InputError, offset_error_rows
from clickodds.features.encoder import Encoder
from clickodds.history.events import EventChunk, EventReader
from clickodds.inference.batches import FeatureBatch, ModelOutputs
from clickodds.inference.explainer import Explainer
from clickodds.inference.scorer import Scorer
from clickodds.inputs.python_reader import read_rows
from clickodds.inputs.raw_batch import RawBatch
from clickodds.schema.explanation import Explanation

Result = TypeVar("Result")


def _map_chunks(
    function: Callable[[RawBatch], Result], encoder: Encoder, rows: Any
) -> Iterator[Result]:
    """Decode `rows` in chunks and apply `function`. Errors report row indices into `rows`."""
    row_offset = 0
    for raw_batch in read_rows(encoder, rows):
        with offset_error_rows(row_offset):
            result = function(raw_batch)
        yield result
        row_offset += len(raw_batch)


def _read_history(reader: EventReader, history: Any) -> Iterator[EventChunk]:
    def read_chunk(raw_batch: RawBatch) -> EventChunk:
        return raw_batch, reader.read_request_events(raw_batch, *reader.identity_columns)

    try:
        yield from _map_chunks(read_chunk, reader.encoder, history)
    except InputError as error:
        error.message = f"in the history: {error.message}"
        raise


class Predictor:
    """A model loaded into this process. Thread-safe."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        self.scorer = Scorer(bundle)
        self.embedding_table = bundle.load_embedding_table()
        self.scorer.verify_samples(self.embedding_table, self.scorer.encode_samples())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a version directory, or the newest version in a model directory."""
        return cls(Bundle.open(path))

    @property
    def version(self) -> str:
        return self.manifest.version

    def predict(self, rows: Any, history: Any = ()) -> Float32Array:
        """Return the primary target's calibrated probability for each row.

        Args:
            rows: A list of dictionaries, or a pandas, Polars or Arrow frame. A frame must have
                every column that the model reads.
            history: For a history model, events of any users, in the same forms as `rows`. Rows
                with a time and feedback are also events. A row sees only strictly earlier events.
        """
        return self._compute_outputs(rows, history).probabilities

    def predict_targets(self, rows: Any, history: Any = ()) -> dict[str, Float32Array]:
        """Like `predict`, but return the probabilities of every target, keyed by label."""
        columns = self._compute_outputs(rows, history).by_target.T.copy()
        return dict(zip(self.manifest.labels, columns, strict=True))

    def _compute_outputs(self, rows: Any, history: Any) -> ModelOutputs:
        scorer, event_index = self.scorer, None
        if scorer.history is not None:
            rows = list(rows) if isinstance(rows, Iterator) else rows  # Iterated twice.
            reader = scorer.history.event_reader
            past_events = (events for _, events in _read_history(reader, history))
            row_events = _map_chunks(reader.extract_events, reader.encoder, rows)
            event_index = scorer.history.build_event_index(chain(past_events, row_events))
        encode = self._encode_frame if hasattr(rows, "__arrow_c_stream__") else scorer.encode
        outputs = [
            scorer.predict(self.embedding_table, features, event_index)
            for features in _map_chunks(encode, scorer.input_encoder, rows)
        ]
        return ModelOutputs.concatenate(outputs, len(scorer.labels))

    def _encode_frame(self, raw_batch: RawBatch) -> FeatureBatch:
        """A dictionary may omit a missing value, but a frame that omits a column is a mistake."""
        features = self.scorer.encode(raw_batch)  # Reports a misspelled column first.
        if not raw_batch.is_complete:
            schema = self.manifest.inputs
            optional_columns = {*schema.optional_columns, schema.feed and schema.feed.time}
            absent_columns = compress(raw_batch.columns, ~raw_batch.present_mask[0])
            if names := [repr(name) for name in absent_columns if name not in optional_columns]:
                raise InputError(
                    f"the frame has no column {', '.join(names)}, which the model reads; "
                    "to score a column as missing, add it with null values"
                )
        return features

    def explain(self, row: Mapping[str, Any], history: Any = ()) -> Explanation:
        """Return each field's contribution to the row's logit, and how its value was encoded."""
        scorer, table, history_tensors = self.scorer, self.embedding_table, None
        explainer = Explainer(scorer, next(read_rows(scorer.input_encoder, [row])))
        if scorer.history is not None and explainer.history_query is not None:
            chunks = _read_history(scorer.history.event_reader, history)
            histories = explainer.select_history(explainer.history_query, chunks)
            history_tensors = scorer.history.build_tensors(table, histories.item_ids, histories)
        return explainer.explain(table, explainer.ids, history_tensors)
