"""Keeps the credentials in URLs out of errors, logs and traces."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

# fsspec chains schemes with "::", and pathlib leaves one slash of the two.
_SCHEME = re.compile(r"(?:\w+::)*([a-zA-Z][a-zA-Z0-9+.-]+):/{1,2}")
_URL_IN_TEXT = re.compile(r"""\b[a-zA-Z][a-zA-Z0-9+.-]+:/[^\s"]*[^\s"'.,:;)\]]""")
_TAKE_GLOBS = "s3", "gs", "gcs", "abfs", "abfss", "hdfs", "file"
_HARMLESS_OPTIONS = "region", "scheme", "endpoint_override", "allow_"
_SHORT = 4


class Url(NamedTuple):
    scheme: str
    """With its colon and slashes."""
    user: str
    """With any password, and the "@"."""
    place: str
    query: str


def split_url(location: str) -> Url:
    """Unlike a URL parser, it allows for a password that is not escaped, and for globs."""
    if not (scheme := _SCHEME.match(location)):
        return Url("", "", location, "")
    rest = location[scheme.end() :]
    host = rest.partition("/")[0]
    # A path may hold an "@" too. Only a colon before the first slash suggests a password.
    at = (rest if ":" in host.partition("@")[0] else host).rfind("@") + 1
    query = re.search(r"[?#][^/]*[=&]" if scheme[1] in _TAKE_GLOBS else r"[?#]", rest)
    stop = query.start() if query else len(rest)
    if stop < at:  # either may hold the other's mark, so nothing is safe to show
        return Url(scheme[0], rest, "", "")
    return Url(scheme[0], rest[:at], rest[at:stop], rest[stop:])


def shown(location: str) -> str:
    """A path or URL without its user, password and query."""
    url = split_url(location)
    return url.scheme + url.place


def redacted(text: str) -> str:
    """Text in which every URL is as `shown`."""
    return _URL_IN_TEXT.sub(lambda url: shown(url[0]), text) if ":/" in text else text


def without_secrets_of(location: str, text: str) -> str:
    """Libraries cut a URL up before they complain of it, so each piece is looked for."""
    url, place = split_url(location), shown(location)
    options = (one for one in url.query[1:].split("&") if not one.startswith(_HARMLESS_OPTIONS))
    secrets = [url.user, *(option.split("=", 1)[-1] for option in options)]
    pieces = {piece for one in secrets for piece in (one, *re.split(r"[:/@?#&=]", one))}
    forms = {form(piece) for piece in pieces for form in (str, quote, unquote)} - {""}
    pattern = "|".join(
        re.escape(one) if len(one) >= _SHORT else rf"(?<!\w){re.escape(one)}(?!\w)"
        for one in sorted(forms, key=len, reverse=True)
    )
    # Not within the place itself, since a user may well be named as their bucket is.
    around = redacted(text.replace(location, place)).split(place)
    return place.join(re.sub(pattern or "$^", "***", part, flags=re.IGNORECASE) for part in around)
