"""Keeps the credentials in URLs out of errors, logs and traces."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/{1,2}")  # pathlib leaves one slash of the two
_URL_IN_TEXT = re.compile(_SCHEME.pattern + r"""[^\s'"]*""")
_QUERY = re.compile(r"\?[\w.%-]+=")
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
    query = _QUERY.search(rest, host.rfind("@") + 1)
    rest, options = (rest[: query.start()], rest[query.start() :]) if query else (rest, "")
    # A path may hold an "@" too. Only a colon before the first slash suggests a password.
    at = (rest if ":" in host.rpartition("@")[2] else rest.partition("/")[0]).rfind("@") + 1
    return Url(scheme[0], rest[:at], rest[at:], options)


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
    options = (option.partition("=") for option in url.query[1:].split("&"))
    secrets = [
        url.user,
        *(one for name, _, one in options if not name.startswith(_HARMLESS_OPTIONS)),
    ]
    pieces = {piece for one in secrets for piece in (one, *re.split(r"[:/@?#]", one))}
    forms = {form(piece) for piece in pieces for form in (str, quote, unquote)} - {""}
    pattern = "|".join(
        re.escape(one) if len(one) >= _SHORT else rf"(?<!\w){re.escape(one)}(?!\w)"
        for one in sorted(forms, key=len, reverse=True)
    )
    # Not within the place itself, since a user may well be named as their bucket is.
    around = redacted(text.replace(location, place)).split(place)
    return place.join(re.sub(pattern or "$^", "***", part, flags=re.IGNORECASE) for part in around)
