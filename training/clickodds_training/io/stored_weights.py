"""The bundle file that only training reads. Reading it needs no torch."""

import numpy as np

from clickodds.arrays import Float32Array, HashArray
from clickodds.artifacts.bundle import WEIGHTS_FILE, Bundle

ID_COUNTS_KEY = "uses"
"""The other keys of `WEIGHTS_FILE` are "MEMBER_INDEX.STATE_DICT_KEY"."""


def load_id_counts(bundle: Bundle) -> Float32Array:
    """Return each id's decayed number of occurrences, or 0 if it has no trained embedding."""
    with np.load(bundle.path / WEIGHTS_FILE) as arrays:
        counts: Float32Array = arrays[ID_COUNTS_KEY]
    return np.pad(counts, (0, bundle.manifest.table.rows - len(counts)))


def load_embedded_hashes(bundle: Bundle) -> HashArray:
    """Return the hashes of the values that have a trained embedding."""
    vocabulary = bundle.load_vocabulary()
    hashes = vocabulary.get_hashes()
    ids = vocabulary.lookup_ids(hashes[:, None], np.zeros(1, np.int32))[:, 0]
    embedded: HashArray = hashes[load_id_counts(bundle)[ids] > 0]
    return embedded
