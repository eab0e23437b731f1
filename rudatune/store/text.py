"""Decoding files that people have saved or edited."""

# Preferred in this order. Spreadsheets on Windows write cp1252, and Latin-1 decodes any bytes.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252", "latin_1"]


def decode(data: bytes) -> str:
    """The text in `data`, without its byte-order mark."""
    from charset_normalizer import from_bytes  # slow to import

    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=float("inf"))
    return str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding)))
