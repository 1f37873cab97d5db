"""The normalization rules that need Python: Unicode forms and list literals."""

import re
import unicodedata

import msgspec

from clickodds.schema.normalization import Normalization
from clickodds.serialization import ITEM_SEPARATOR

WHITESPACE = "".join(map(chr, range(ord(" ") + 1)))
"""The characters that the kernels trim."""
_UNICODE_SPACE = re.compile("[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]")
_ZERO_WIDTH_SPACE = re.compile("[\u200b\ufeff]")

# A tuple has a comma or is empty, unlike a value such as "(not set)".
_LIST_LITERAL = re.compile(
    r"(?:ARRAY|array\()?\[(.*)\](?:,\s*dtype=[\w<'|]+)?\)?|\{(.*)\}|\(([^,]*,.*)\)|(?:set)?\(()\)",
    re.DOTALL,
)
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.|'')*+'"""
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")
_ITEM = re.compile(rf"""({_QUOTED})|([^, \n\r\t](?:(?!\s['"])[^,])*)""")
_SPACED_NUMBERS = re.compile(r"[\d\s.eE+-]+")
_NESTING = re.compile(rf"[\[\]{{}}{ITEM_SEPARATOR}]")


def _unquote(token: str) -> str:
    content = token[1:-1]
    if token[0] == "'":
        content = content.replace("''", "'")
    if "\\" not in content:
        return content
    escaped = content
    if token[0] == "'":
        escaped = content.replace("\\'", "'").replace('"', '\\"')
    try:
        return msgspec.json.decode('"' + escaped.replace("\\x", "\\u00") + '"', type=str)
    except (msgspec.DecodeError, UnicodeError):
        return content


def parse_list_literal(text: str) -> list[str] | None:
    """Return the items of a list as JSON, Python, NumPy or SQL print it, or None for other text."""
    match = _LIST_LITERAL.fullmatch(text)
    if match is None or ITEM_SEPARATOR in text:
        return None
    content = match[match.lastindex or 0]
    if "np." in content:
        content = _NUMPY_SCALAR.sub(r"\1", content)
    if _SPACED_NUMBERS.fullmatch(content):
        return content.split()
    tokens = _ITEM.findall(content)
    if _NESTING.search("".join([unquoted for _, unquoted in tokens])):
        return None
    return [_unquote(quoted) if quoted else unquoted for quoted, unquoted in tokens]


def rewrite_text(text: str, normalization: Normalization) -> str:
    """Return the trimmed text that the kernels hash in place of `text`."""
    text = _normalize_unicode(text, normalization)
    if normalization.list_literals and (items := parse_list_literal(text)) is not None:
        # An escape sequence may have produced more characters to normalize.
        text = _normalize_unicode(ITEM_SEPARATOR.join(items), normalization)
    return "" if text in normalization.null_tokens else text


def _normalize_unicode(text: str, normalization: Normalization) -> str:
    if normalization.unicode and not text.isascii():
        text = _UNICODE_SPACE.sub(" ", _ZERO_WIDTH_SPACE.sub("", text))
        text = unicodedata.normalize("NFC", text)
    return text.strip(WHITESPACE)


def split_list(text: str, normalization: Normalization) -> list[str]:
    """Return all non-missing items of a list value, as the kernels read them."""
    pattern = f"[{re.escape(normalization.separators + ITEM_SEPARATOR)}]"
    items = (
        item.strip(WHITESPACE) for item in re.split(pattern, rewrite_text(text, normalization))
    )
    return [item for item in items if item and item not in normalization.null_tokens]
