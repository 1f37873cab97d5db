"""The preprocessing stages, in order. Memory use does not grow with the number of rows."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from clickodds.arrays import BoolArray, Int64Array
from clickodds.artifacts.bundle import compute_checksum
from clickodds.artifacts.manifest import DataSummary, StoredParseOptions
from clickodds.errors import InputError
from clickodds.schema.example import build_example_row
from clickodds.schema.fields import Schema
from clickodds.serialization import ITEM_SEPARATOR
from clickodds_training.config.data_settings import ParseOptions
from clickodds_training.data.dataset import DatasetMetadata
from clickodds_training.io.data_source import ArrowTable, LogError
from clickodds_training.io.log_reader import LogReader
from clickodds_training.io.stored_weights import load_embedded_hashes
from clickodds_training.preprocessing.corrections.censoring import censor_labels
from clickodds_training.preprocessing.corrections.weighting import RowWeighter
from clickodds_training.preprocessing.encoding.bucketizer import Bucketizer
from clickodds_training.preprocessing.encoding.dataset_files import SPLIT_NAMES, save_dataset
from clickodds_training.preprocessing.encoding.labeled_rows import LabeledRows
from clickodds_training.preprocessing.encoding.row_writer import write_rows
from clickodds_training.preprocessing.encoding.shuffle import (
    ExternalShuffler,
    list_optional_arrays,
    load_log_indices,
)
from clickodds_training.preprocessing.encoding.split import (
    TRAIN,
    VALIDATION,
    Splitter,
    select_splitter,
    validate_target_classes,
)
from clickodds_training.preprocessing.encoding.target_leakage import detect_target_leakage
from clickodds_training.preprocessing.encoding.unseen_values import check_unseen_values
from clickodds_training.preprocessing.encoding.vocabulary_fitting import fit_vocabulary
from clickodds_training.preprocessing.observations.selection import select_observations
from clickodds_training.preprocessing.planning import schema_inference
from clickodds_training.preprocessing.planning.feature_plan import FeaturePlan
from clickodds_training.preprocessing.planning.planner import PreprocessingInputs
from clickodds_training.preprocessing.reading_pass import plan_and_spill
from clickodds_training.preprocessing.statistics import build_count_statistics
from clickodds_training.threads import map_in_order

_MAX_SAMPLE_ROWS = 32


def build_dataset_files(inputs: PreprocessingInputs, output_directory: Path) -> None:
    """Plan, split and encode a log, and write the files that `load_dataset` reads."""
    log, settings, previous = inputs.log, inputs.settings, inputs.previous
    plan, spilled = plan_and_spill(inputs, output_directory)
    parent = previous.manifest if previous else None
    spilled, cutoff = censor_labels(spilled, plan, settings, parent)
    observations = select_observations(inputs, plan, spilled)
    try:
        splitter, class_counts, notes = select_splitter(
            observations.spilled, settings, plan.labels[0], has_time=plan.time is not None
        )
        target_counts = splitter.count_training_classes()
        # In a warm start, the parent has learned the secondary targets.
        validate_target_classes(target_counts[: 1 if previous else None], plan.labels, plan.funnel)
    except InputError as error:
        raise LogError(f"{log.name}: {error}") from None
    row_counts = class_counts.sum(axis=1).tolist()
    impression_counts = observations.count_impressions(splitter) if plan.weight else class_counts
    notes += observations.notes

    bucketizer = Bucketizer(plan.schema, plan.unfitted_indices, splitter)
    leaks = detect_target_leakage(
        splitter, bucketizer, target_counts, plan.labels, plan.pinned_columns
    )
    if leaks:
        plan, splitter, note = _exclude_leaking_columns(log, plan, splitter, leaks)
        bucketizer = Bucketizer(plan.schema, plan.unfitted_indices, splitter)
        notes.append(note)

    min_count = settings.min_count or (2 if row_counts[TRAIN] <= 1_000_000 else 5)
    known_hashes = load_embedded_hashes(previous) if previous else np.empty(0, np.uint64)
    fit = partial(
        fit_vocabulary, min_count=min_count, known_hashes=known_hashes, max_size=settings.max_values
    )
    vocabulary, id_count, limit_notes = fit(splitter, bucketizer)
    unseen, unseen_notes = check_unseen_values(splitter, bucketizer, vocabulary, plan)
    if unseen:
        splitter = replace(splitter, spilled=splitter.spilled.exclude_columns(unseen, plan.schema))
        plan = plan.exclude_columns(unseen)
        bucketizer = Bucketizer(plan.schema, plan.unfitted_indices, splitter)
        vocabulary, id_count, limit_notes = fit(splitter, bucketizer)
    weighter = RowWeighter(splitter.spilled, bucketizer, plan, settings, cutoff, parent)
    corrections = weighter.correct_rows()
    splitter = replace(splitter, spilled=corrections.spilled)
    notes += [*unseen_notes, *limit_notes, *corrections.notes]

    optional_arrays = list_optional_arrays(plan.weight, len(plan.labels), bool(corrections.summary))
    shufflers = [
        ExternalShuffler(
            output_directory / name, count, plan.schema.slot_count, optional_arrays, settings.seed
        )
        for name, count in zip(SPLIT_NAMES, row_counts, strict=True)
    ]
    statistics = write_rows(
        splitter, bucketizer, vocabulary, id_count, shufflers, observations.recorder
    )
    observations.recorder.build_record().save(output_directory)

    sample_rows, example_row = _select_example_rows(
        plan.schema, splitter.spilled.raw_sample, statistics.sample_assignments == VALIDATION
    )
    summary = _summarize_preprocessing(inputs, plan, impression_counts, min_count, notes)
    summary = summary.model_copy(update=corrections.summary)
    schema, negative_rate = bucketizer.schema, summary.negative_rate * settings.keep_negatives
    if previous.manifest.table.count_columns if previous else settings.statistics:
        train, validation = (load_log_indices(output_directory / name) for name in SPLIT_NAMES)
        rows = LabeledRows(splitter, bucketizer, negative_rate, train, validation)
        result = build_count_statistics(schema, vocabulary, rows, settings, previous)
        result.statistics.save(output_directory)
        schema, summary = result.schema, summary.model_copy(update={"counting": result.settings})
    splitter.spilled.delete_files()
    metadata = DatasetMetadata(
        schema=schema,
        labels=plan.labels,
        funnel=plan.funnel,
        split_by_time=splitter.cutoff_time is not None,
        negative_rate=negative_rate,
        sample_rows=sample_rows,
        example_row=example_row,
        field_statistics=statistics.field_statistics,
        preprocessing=summary,
        has_new_rows=observations.spilled.has_new_rows,
    )
    save_dataset(output_directory, metadata, vocabulary, statistics.id_counts, plan.lookup_tables)


def _exclude_leaking_columns(
    log: LogReader, plan: FeaturePlan, splitter: Splitter, leaks: dict[str, str]
) -> tuple[FeaturePlan, Splitter, str]:
    """Return the plan and splitter without the columns in `leaks`, and a note for the user."""
    hint = (
        "To keep a column that is available at prediction time, "
        "list it in --categorical, --numeric, --list or --text"
    )
    if leaks.keys() >= set(plan.schema.columns):
        raise LogError(f"{schema_inference.format_no_features_error(log, leaks)}. {hint}")
    note = f"Excluded for target leakage: {', '.join(map(repr, leaks))}. {hint}."
    spilled = splitter.spilled.exclude_columns(leaks, plan.schema)
    return plan.exclude_columns(leaks), replace(splitter, spilled=spilled), note


def _select_example_rows(
    schema: Schema, raw_sample: ArrowTable, validation_mask: BoolArray
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return a few validation rows, and an example request that has no rare value."""
    rows = pl.DataFrame(raw_sample).select(pl.all().str.replace_all(ITEM_SEPARATOR, "|"))
    candidates = rows.filter(validation_mask) if validation_mask.any() else rows
    example = build_example_row(schema, rows.to_dict(as_series=False))
    return candidates.gather_every(len(candidates) // _MAX_SAMPLE_ROWS + 1).to_dicts(), example


def _summarize_preprocessing(
    inputs: PreprocessingInputs,
    plan: FeaturePlan,
    class_counts: Int64Array,
    min_count: int,
    notes: list[str],
) -> DataSummary:
    parse_options = inputs.settings.model_dump(include=set(ParseOptions.model_fields))
    if len(plan.labels) > 1:
        parse_options["label"] = plan.labels[0]
    parse_options["date_order"] = inputs.log.get_date_order(plan.time)
    negative_rate = inputs.settings.negative_rate or 1.0
    downsampled_files = inputs.log.files if negative_rate < 1 else ()
    return DataSummary(
        layouts=tuple(dict.fromkeys(source.format_name for source in inputs.log.sources)),
        preset=plan.preset,
        spelling=StoredParseOptions(**parse_options),
        weight=plan.weight,
        time=plan.time,
        time_format=plan.time_format,
        time_of_day=plan.time_of_day,
        negative_rate=negative_rate,
        downsampled_files=tuple(map_in_order(compute_checksum, downsampled_files)),
        numeric_ids=plan.numeric_ids,
        min_count=min_count,
        rows=dict(zip(SPLIT_NAMES, class_counts.sum(axis=1).tolist(), strict=True)),
        clicks=dict(zip(SPLIT_NAMES, class_counts[:, 1].tolist(), strict=True)),
        reasons=plan.reasons,
        notes=tuple(notes),
    )
