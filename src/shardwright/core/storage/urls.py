"""URLs, and the credentials that they may carry."""

import re
from typing import NamedTuple

# A password may hold a slash, so `user:` that no port follows runs to the next `@`.
_USER_INFO = re.compile(r"[^/:?#@\[]*:(?!\d+(?:[/?#]|$))[^@]*@(?:[^/?#]*@)?|[^/?#]*@")
_WEB_QUERY = re.compile(r"[?#].*", re.DOTALL)
# Elsewhere a lone `?` is a glob or part of a key.
_OTHER_QUERY = re.compile(r"\?[\w.-]+=.*", re.DOTALL)
WEB_SCHEMES = ("http", "https")


class Url(NamedTuple):
    """The parts, with their punctuation, add up to the text."""

    scheme: str
    user_info: str
    path: str
    """From the host or bucket on."""
    query: str

    @classmethod
    def parse(cls, text: str) -> "Url":
        scheme, _, rest = text.partition("://")
        scheme = scheme.lower()
        user_info = match[0] if (match := _USER_INFO.match(rest)) else ""
        rest = rest.removeprefix(user_info)
        query = match[0] if (match := (_WEB_QUERY if scheme in WEB_SCHEMES else _OTHER_QUERY).search(rest)) else ""
        return cls(scheme, user_info, rest.removesuffix(query), query)

    @property
    def whole(self) -> str:
        return f"{self.scheme}://{self.user_info}{self.path}{self.query}"

    @property
    def public(self) -> str:
        return f"{self.scheme}://{self.path}"


def without_credentials(text: str) -> str:
    """The text, less the user info and the query of every URL in it."""
    return re.sub(r"[a-zA-Z][a-zA-Z0-9+.-]*://[^\s'\"]+", lambda url: Url.parse(url[0]).public, text)
