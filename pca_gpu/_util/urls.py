"""Telling a URL from a local path."""

import os
import re

# `Path` turns "s3://bucket" into "s3:/bucket". A scheme of one letter is a Windows drive. fsspec chains with "::".
_URL = re.compile(r"([a-z][\w+.-]*::)*[a-z][\w+.-]+:[/\\]", re.IGNORECASE)


def url_scheme(path: str | os.PathLike[str]) -> str | None:
    """The start of a URL, such as "s3://", or None for a local path. The rest may hold a password: never show it."""
    found = _URL.match(os.fspath(path))
    return found and found[0][:-1] + "//"
