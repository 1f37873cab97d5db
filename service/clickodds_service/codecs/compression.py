"""Decompresses request bodies within a size limit."""

import zlib

from clickodds.errors import InputError, MalformedError, TooLargeError

_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS
_MAX_GZIP_MEMBERS = 8


class UnsupportedEncodingError(InputError):
    status = 415


def create_body_too_large_error(max_bytes: int) -> TooLargeError:
    return TooLargeError(f"the body is larger than this route's limit of {max_bytes} bytes")


def decompress_body(body: bytes, content_encoding: str, max_bytes: int) -> bytes:
    if content_encoding.lower() == "identity":
        return body
    if content_encoding.lower() not in ("gzip", "x-gzip"):
        raise UnsupportedEncodingError("the only Content-Encoding supported is gzip")
    # The gzip module parses members, file names and padding in Python, which can take seconds.
    output = b""
    for _ in range(_MAX_GZIP_MEMBERS):
        member = zlib.decompressobj(_GZIP_WINDOW_BITS)
        try:
            output += member.decompress(body, max_bytes + 1 - len(output))
        except zlib.error as error:
            raise MalformedError(f"the body is not valid gzip: {error}") from None
        if len(output) > max_bytes:
            raise create_body_too_large_error(max_bytes)
        if not member.eof:
            raise MalformedError("the body is not valid gzip: it is truncated")
        if not (body := member.unused_data):
            return output
    raise TooLargeError(f"a body may contain at most {_MAX_GZIP_MEMBERS} gzip members")
