"""The stable 64-bit hash. Bundles store its results, so it must never change."""

import numpy as np

from clickodds.arrays import ByteArray
from clickodds.kernels.jit import PADDING, kernel, load_word

_MULTIPLIER_A = np.uint64(0xBF58476D1CE4E5B9)
_MULTIPLIER_B = np.uint64(0x94D049BB133111EB)
_ALL_BITS = np.uint64(2**64 - 1)


@kernel
def mix_hash(state: np.uint64, word: np.uint64) -> np.uint64:
    """Mix `word` into `state` with the SplitMix64 finalizer."""
    state ^= word
    state = (state ^ (state >> np.uint64(30))) * _MULTIPLIER_A
    state = (state ^ (state >> np.uint64(27))) * _MULTIPLIER_B
    return state ^ (state >> np.uint64(31))


@kernel
def load_partial_word(data: ByteArray, start: int, end: int) -> np.uint64:
    """Load a span of one to eight bytes as a little-endian integer."""
    word: np.uint64 = load_word(data, start)
    return word & (_ALL_BITS >> np.uint64(64 - 8 * (end - start)))


@kernel
def hash_bytes(data: ByteArray, start: int, end: int, seed: np.uint64) -> np.uint64:
    state = seed + np.uint64(end - start) * _MULTIPLIER_B
    while end - start > 8:
        state = mix_hash(state, load_word(data, start))
        start += 8
    return mix_hash(state, load_partial_word(data, start, end) if end > start else np.uint64(0))


def pad_buffer(text: bytes) -> ByteArray:
    """Return a writable copy followed by PADDING, so that kernels may read eight bytes at once."""
    return np.frombuffer(bytearray().join((text, PADDING)), np.uint8)


def hash_name(name: str) -> int:
    text = name.encode()
    return int(hash_bytes(pad_buffer(text), 0, len(text), np.uint64(0)))


def pack_word(text: str) -> int:
    """Return what `load_partial_word` returns for the first eight bytes of `text`."""
    return int.from_bytes(text.encode()[:8], "little")
