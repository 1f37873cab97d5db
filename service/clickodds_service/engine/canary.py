"""Routes a fraction of the traffic to a canary version."""

import random

import numpy as np

from clickodds.arrays import BoolArray
from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.kernels.hashing import hash_name
from clickodds.schema.fields import Field
from clickodds_service.engine.loaded_model import LoadedModel
from clickodds_service.engine.request import RowSource
from clickodds_service.repository.rollout_state import Canary

_FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class CanaryRouter:
    def __init__(self, canary: Canary, model: LoadedModel) -> None:
        self.model = model
        self.sticky_encoder = None
        if canary.sticky is not None:
            # The model need not read the sticky field: a user id is rarely a feature.
            schema = model.manifest.inputs.with_fields(Field(name=canary.sticky))
            self.sticky_encoder = Encoder(schema)
        self._traffic_fraction = canary.share
        # Salted, so that successive canaries are assigned different users.
        self._salt = np.uint64(hash_name(canary.version))

    def select_rows(self, rows: RowSource, row_count: int) -> BoolArray:
        """Return which of the first `row_count` rows go to the canary.

        A row is assigned by the hash of its sticky value, or randomly if it has none.
        """
        draws = np.array([random.random() for _ in range(row_count)])
        if (encoder := self.sticky_encoder) is not None:
            for raw_batch, context in rows(encoder):
                if context is None:
                    all_hashes = encoder.hash_batch(raw_batch)
                else:
                    all_hashes = encoder.hash_batch(raw_batch, encoder.hash_batch(context))
                hashes = all_hashes[:row_count, 0]
                present = np.flatnonzero(hashes != encoder.missing_hashes[0])
                mixed = (hashes[present] ^ self._salt) * _FIBONACCI_HASH_MULTIPLIER
                draws[present] = mixed / 2.0**64
                break
        return draws < self._traffic_fraction

    def selects_request(self, rows: RowSource) -> bool:
        """One version scores a whole request, so its first row decides."""
        try:
            return bool(self.select_rows(rows, 1)[0])
        except InputError:
            return False  # The live version scores the request or reports the error.
