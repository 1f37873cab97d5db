"""The pass over a spilled log that selects the values which get an embedding."""

from clickodds.arrays import ByteArray, Float32Array, HashArray
from clickodds.features.vocabulary import Vocabulary, get_first_value_id
from clickodds_training.preprocessing.encoding.bucketizer import Bucketizer
from clickodds_training.preprocessing.encoding.split import TRAIN, Splitter
from clickodds_training.preprocessing.encoding.vocabulary_builder import (
    VocabularyBuilder,
    compute_vocabulary_limit,
)
from clickodds_training.threads import map_in_order


def fit_vocabulary(
    splitter: Splitter,
    bucketizer: Bucketizer,
    min_count: int,
    known_hashes: HashArray,
    max_size: int | None,
) -> tuple[Vocabulary, int, list[str]]:
    """Return the vocabulary of the training rows, the number of embedding ids, and any notes."""

    def read_chunk(item: tuple[slice, ByteArray]) -> tuple[HashArray, Float32Array]:
        chunk, assignments = item
        counts = splitter.spilled.read_metadata(chunk)["count"] * (assignments == TRAIN)
        return bucketizer.read_hashes(chunk), counts

    max_size = max_size or compute_vocabulary_limit()
    builder = VocabularyBuilder(max_size)
    for hashes, counts in map_in_order(read_chunk, splitter.iterate_assignments()):
        # A row that stands for several observations counts that often, up to `min_count`.
        for repetition in range(min(min_count, int(counts.max()))):
            builder.add_rows(hashes, counts > repetition)
    selected = builder.select_hashes(min_count, known_hashes)
    field_count = len(bucketizer.schema.fields)
    note = (
        f"The vocabulary is limited to the {max_size:,} most frequent values, so some values "
        f"with {min_count} or more rows have no embedding. To raise the limit, set max_values, "
        "whose default depends on the memory size."
    )
    id_count = get_first_value_id(field_count) + len(selected)
    return Vocabulary.build(selected, field_count), id_count, [note] * builder.is_truncated
