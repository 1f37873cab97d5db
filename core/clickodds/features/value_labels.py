"""Human-readable labels for field values. A model stores only their hashes."""

from bisect import bisect_left

import numpy as np

from clickodds.kernels.field_values import hash_category, pack_rules
from clickodds.kernels.hashing import hash_name, pad_buffer
from clickodds.kernels.rewriting import split_list
from clickodds.kernels.tokenization import tokenize_text
from clickodds.schema.fields import Field


def format_bucket(field: Field, value: float) -> str:
    """Format the bucket of a numeric field that contains `value`, such as "(10, 50]"."""
    bucket = bisect_left(field.edges, value)
    low = f"({field.edges[bucket - 1]:.12g}" if bucket else "(-inf"
    high = f"{field.edges[bucket]:.12g}]" if bucket < len(field.edges) else "inf)"
    return f"{low}, {high}"


def split_items(field: Field, text: str) -> list[str]:
    """Return the list items or text tokens that the encoder reads, in slot order."""
    normalization = field.normalization
    if field.kind == "text":
        text = ",".join(tokenize_text(text, field.slots))
    items = split_list(text, normalization)
    if len(items) > field.slots and normalization.unordered:
        seed, rules = np.uint64(hash_name(field.name) >> 1), pack_rules(normalization)

        def hash_item(item: str) -> int:
            data = item.encode()
            return int(hash_category(pad_buffer(data), 0, len(data), seed, rules)[0])

        items.sort(key=hash_item)
    return items[: field.slots]
