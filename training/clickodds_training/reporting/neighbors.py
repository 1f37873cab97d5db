"""Nearest-neighbor search by cosine similarity over word and item embeddings."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import torch

from clickodds.arrays import Float32Array, IdArray
from clickodds.artifacts.bundle import Bundle
from clickodds.errors import InputError, NotFoundError
from clickodds.features.encoder import Encoder
from clickodds.features.pooling import EmbeddingPooler
from clickodds.features.vocabulary import get_first_value_id
from clickodds.kernels.tokenization import tokenize_text
from clickodds_training.models.user_item import UserItemModel
from clickodds_training.reporting.ablation import ABLATION_MODELS
from clickodds_training.trainer.warm_start import load_ensemble


@dataclass(frozen=True)
class Neighbor:
    name: str
    similarity: float
    """The cosine similarity."""
    text: str = ""


def _find_nearest(vectors: Float32Array, count: int) -> list[tuple[int, float]]:
    """Return the index and similarity of the `count` nearest vectors to the query `vectors[0]`."""
    unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    similarities = unit_vectors[1:] @ unit_vectors[0]
    indices = np.argsort(-similarities, kind="stable")[:count].tolist()
    return [(index + 1, float(similarities[index])) for index in indices]


class NeighborSearch:
    def __init__(self, bundle: Bundle) -> None:
        state = load_ensemble(bundle).members[0]
        if not isinstance(state.model, UserItemModel):
            raise InputError(
                f"neighbor search requires one of the models {', '.join(ABLATION_MODELS)}"
            )
        schema = bundle.manifest.inputs
        self._model = state.model
        self._embedding_table = state.embedding_table.numpy()
        self._vocabulary = bundle.load_vocabulary()
        self._item_schema = schema.item_schema
        catalog = bundle.load_lookup_tables(with_values=True)[0]
        text_columns = [field.column for field in catalog.schema.fields if field.kind == "text"]
        self._items = pl.read_parquet(catalog.values_parquet, columns=[catalog.key, *text_columns])
        self._encoder = Encoder(self._item_schema, [catalog])
        self._oov_ids = Encoder(schema).oov_ids[-self._item_schema.slot_count :]
        self._first_value_id = get_first_value_id(len(schema.fields))

    def _encode_column(self, column: str, values: list[str]) -> IdArray:
        raw_batch = self._encoder.read_table(pl.DataFrame({column: values}))
        return self._vocabulary.lookup_ids(self._encoder.hash_batch(raw_batch), self._oov_ids)

    def _compute_embeddings(self, ids: IdArray) -> Float32Array:
        """Return [row_count, field_count, factor_count], without the linear weights."""
        pooled = EmbeddingPooler(self._item_schema, "fields")(self._embedding_table, ids)
        return self._model.mask_embeddings(torch.from_numpy(pooled)).numpy()[..., 1:]

    def find_similar_items(self, item: str, count: int) -> list[Neighbor]:
        """An item's vector concatenates the embeddings of its id and its features."""
        column = self._item_schema.columns[0]
        items = pl.concat([pl.DataFrame({column: [item]}), self._items], how="diagonal_relaxed")
        hashes = self._encoder.hash_batch(self._encoder.read_table(items.select(column)))
        # Row 0 is the query, and its duplicate in the catalog is dropped.
        keep_mask = hashes[:, 0] != hashes[0, 0]
        if keep_mask[1:].all():
            raise NotFoundError(f"the model's catalog has no item {item!r}")
        keep_mask[0] = True
        items = items.filter(keep_mask)
        ids = self._vocabulary.lookup_ids(hashes[keep_mask], self._oov_ids)
        vectors = self._compute_embeddings(ids).reshape(len(ids), -1)
        return [
            Neighbor(items[index, 0], similarity, " ".join(filter(None, items.row(index)[1:])))
            for index, similarity in _find_nearest(vectors, count)
        ]

    def find_similar_words(self, word: str, count: int) -> list[Neighbor]:
        """Search the first text field in which `word` has a trained embedding."""
        if len(query := tokenize_text(word, 2)) != 1:
            raise InputError(f"{word!r} is not one word")
        for field_index, field in enumerate(self._item_schema.fields):
            if field.kind != "text":
                continue
            texts = self._items[field.column].drop_nulls()
            corpus = [token for text in texts for token in tokenize_text(text, field.slots)]
            tokens = list(dict.fromkeys(query + corpus))
            ids = self._encode_column(field.column, tokens)
            is_known = ids[:, self._item_schema.slot_offsets[field_index]] >= self._first_value_id
            vectors = self._compute_embeddings(ids[is_known])[:, field_index]
            if is_known[0] and vectors[0].any():
                tokens = np.array(tokens)[is_known].tolist()
                nearest = _find_nearest(vectors, count)
                return [Neighbor(tokens[index], similarity) for index, similarity in nearest]
        raise NotFoundError(f"the vocabulary of the item texts has no word {word!r}")
