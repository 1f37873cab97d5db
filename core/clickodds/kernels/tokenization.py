"""Word tokenization for any Unicode script."""

import unicodedata

import regex

from clickodds.schema.normalization import NULL_TOKENS

# Scripts that are written without spaces yield one token per character.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_TOKEN_PATTERN = regex.compile(
    rf"[{_UNSPACED}]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.VERSION1
)
_MAX_CHARACTERS_PER_TOKEN = 64


def tokenize_text(text: str, max_tokens: int) -> list[str]:
    """Return the first `max_tokens` words, after NFKC normalization and case folding."""
    if text.strip() in NULL_TOKENS:
        return []
    prefix = text[: max_tokens * _MAX_CHARACTERS_PER_TOKEN]
    tokens: list[str] = _TOKEN_PATTERN.findall(unicodedata.normalize("NFKC", prefix).casefold())
    return tokens[:max_tokens]
