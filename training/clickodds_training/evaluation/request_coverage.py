"""Measuring how many of a model's fields its OpenRTB mapping populates from sample requests."""

from typing import Any

import numpy as np

from clickodds.errors import InputError
from clickodds.inference.predictor import Predictor
from clickodds.inputs.openrtb.reader import NO_MAPPING_MESSAGE
from clickodds.serialization import ITEM_SEPARATOR
from clickodds_training.evaluation.scoring import open_log_for_model
from clickodds_training.io.data_source import LogError
from clickodds_training.io.log_reader import LogInput, get_column_roles


def compute_coverage(predictor: Predictor, data: LogInput) -> dict[str, Any]:
    """Count, per field, the impressions with a value and those with an in-vocabulary value."""
    schema, encoder = predictor.manifest.inputs, predictor.scorer.encoder
    if schema.openrtb is None:
        raise InputError(NO_MAPPING_MESSAGE)
    log = open_log_for_model(predictor.manifest, data)
    for source in log.sources:
        if source.openrtb is None:
            raise LogError(f"{source.name}: expected a bid request, or one per line")
    row_count, counts = 0, np.zeros((len(schema.fields), 2))
    unseen_examples: dict[int, str] = {}
    first_slots = list(schema.slot_offsets[:-1])
    for batch in log.read_batches(get_column_roles(schema)):
        with batch.add_error_location():
            hashes = encoder.hash_batch(encoder.read_table(batch.table))
        ids = encoder.lookup_ids(hashes, predictor.scorer.vocabulary)
        encoder.count_unseen_and_missing(hashes, ids, counts)
        row_count += len(batch)
        is_present = (hashes != encoder.missing_hashes)[:, first_slots]
        is_unseen = (ids == encoder.oov_ids)[:, first_slots] & is_present
        for index in set(np.flatnonzero(is_unseen.any(axis=0)).tolist()) - unseen_examples.keys():
            value = batch.table[schema.fields[index].column][int(is_unseen[:, index].argmax())]
            unseen_examples[index] = (value.as_py() or "").partition(ITEM_SEPARATOR)[0]
    fields = []
    for index, field in enumerate(schema.fields):
        column_mapping = schema.openrtb.columns.get(field.column)
        unseen_count, missing_count = map(int, counts[index])
        fields.append(
            {
                "field": field.name,
                "paths": list(column_mapping.paths) if column_mapping else [],
                "filled": row_count - missing_count,
                "known": row_count - missing_count - unseen_count,
                "unseen_example": unseen_examples.get(index),
            }
        )
    return {"version": predictor.version, "impressions": row_count, "fields": fields}
