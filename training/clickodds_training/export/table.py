"""Assembling a bundle's vocabulary and table from the embeddings and the count statistics."""

import numpy as np

from clickodds.arrays import Float32Array
from clickodds.features.vocabulary import Vocabulary
from clickodds_training.tuning.trained_model import TrainedModel


def build_table(trained: TrainedModel) -> tuple[Vocabulary, Float32Array]:
    """Append the count columns, and rows for the values and crosses that have only counts."""
    dataset, ensemble = trained.dataset, trained.final_ensemble
    embeddings = ensemble.concatenate_tables().numpy()
    if not ensemble.uses_counts or (statistics := dataset.statistics) is None:
        return dataset.vocabulary, embeddings
    is_refitted = ensemble is not trained.holdout_ensemble
    counts = statistics.refit_columns if is_refitted else statistics.holdout_columns
    embedded_count, embedding_dim = embeddings.shape
    table = np.empty((len(counts), embedding_dim + counts.shape[1]), np.float32)
    table[:, embedding_dim:] = counts
    table[:embedded_count, :embedding_dim] = embeddings
    extra_embeddings = table[embedded_count:, :embedding_dim]
    extra_embeddings[:] = embeddings[statistics.extra_embedding_ids]
    if trained.previous is not None:
        is_inherited = statistics.extra_embedding_ids < 0
        hashes = statistics.extra_hashes[is_inherited, None]
        ids = trained.previous.load_vocabulary().lookup_ids(hashes, np.zeros(1, np.int32))
        extra_embeddings[is_inherited] = trained.previous.load_embedding_table()[
            ids[:, 0], :embedding_dim
        ]
    hashes = np.concatenate([dataset.vocabulary.get_hashes(), statistics.extra_hashes])
    return Vocabulary.build(hashes, len(dataset.schema.fields)), table
