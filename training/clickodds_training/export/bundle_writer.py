"""Writing a `TrainedModel` as a new version, after verifying its ONNX graph against torch."""

import json
from pathlib import Path

import numpy as np

from clickodds.arrays import Float32Array
from clickodds.artifacts.bundle import (
    EMBEDDING_TABLE_FILE,
    SAMPLES_FILE,
    VOCABULARY_FILE,
    Bundle,
    commit_bundle,
    write_manifest,
)
from clickodds.artifacts.lookup_files import save_lookup_tables
from clickodds.artifacts.manifest import BundleMetadata, TableShape, TrainingSummary
from clickodds.filesystem import create_staging_directory
from clickodds.inference.predictor import Predictor
from clickodds_training.export.module import ExportModule, create_position_layer
from clickodds_training.export.ranking_graph import save_graphs
from clickodds_training.export.table import build_table
from clickodds_training.export.verification import build_samples, verify_export
from clickodds_training.models.state import build_model_inputs
from clickodds_training.trainer.warm_start import describe_members, save_parameters
from clickodds_training.tuning.trained_model import TrainedModel


def write_bundle(trained: TrainedModel, model_directory: Path) -> Bundle:
    """Add a version to `model_directory`, atomically.

    Raises:
        BundleError: The exported graph does not reproduce torch's probabilities.
    """
    dataset, ensemble = trained.dataset, trained.final_ensemble
    vocabulary, table = build_table(trained)
    example_batch = trained.data.validation.take(np.arange(1))
    example = build_model_inputs(
        ensemble.concatenate_tables(), ensemble.pooling_mode, example_batch
    )
    with create_staging_directory(model_directory) as staging:
        position = create_position_layer(trained.schema, dataset.preprocessing)
        module = ExportModule(ensemble, trained.final_calibrations, dataset.funnel, position)
        save_graphs(module.to_onnx(example), staging)
        np.save(staging / VOCABULARY_FILE, vocabulary.entries)
        np.save(staging / EMBEDDING_TABLE_FILE, table)
        save_lookup_tables(staging, trained.schema, dataset.lookup_tables)
        save_parameters(ensemble, trained.data.total_id_counts, staging)
        if dataset.learned_rows:
            dataset.learned_rows.save(staging)
        (staging / SAMPLES_FILE).write_text(json.dumps(build_samples(trained, vocabulary, table)))
        bundle = write_manifest(staging, _build_metadata(trained, table))
        verify_export(Predictor(bundle), trained)
        return commit_bundle(bundle)


def _build_metadata(trained: TrainedModel, table: Float32Array) -> BundleMetadata:
    dataset, ensemble = trained.dataset, trained.final_ensemble
    count_columns = table.shape[1] - sum(member.model.embedding_dim for member in ensemble.members)
    primary, has_secondary_targets = trained.targets[0], len(trained.targets) > 1
    return BundleMetadata(
        model=trained.model_name,
        label=primary.label,
        targets=trained.targets if has_secondary_targets else (),
        funnel=dataset.funnel and has_secondary_targets,
        inputs=trained.schema,
        table=TableShape(
            rows=len(table),
            width=table.shape[1],
            layout=ensemble.pooling_mode,
            count_columns=count_columns,
        ),
        history_length=ensemble.history_length,
        calibration=primary.calibration,
        base_rate=primary.base_rate,
        metrics=primary.metrics,
        shares=dataset.field_statistics,
        example=dataset.example_row,
        reading=dataset.preprocessing.model_copy(
            update={} if count_columns else {"counting": None}
        ),
        training=TrainingSummary(
            seed=trained.seed,
            rows=dataset.preprocessing.rows["train"],
            refitted=ensemble is not trained.holdout_ensemble,
            warm_start=trained.previous.manifest.version if trained.previous else None,
            best_epochs=tuple(result.best_record.epoch for result in trained.fit_results),
            multiplications_a_row=ensemble.count_multiplications(),
            members=describe_members(ensemble),
        ),
    )
