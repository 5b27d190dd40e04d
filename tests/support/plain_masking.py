"""`mask_pii` in plain, slow Python: it tries each place of a whole text, and has no regular expression."""

import ipaddress
import string
import unicodedata


def is_letter(character):
    return unicodedata.category(character) in ("Lu", "Ll") or "\u0300" <= character <= "\u036f"


def is_alphanumeric(character):
    return is_letter(character) or character in string.digits


def is_email(text):
    name, _, domain = text.partition("@")
    *labels, last = domain.split(".")
    is_encoded = last.startswith("xn--") and last[4:] and set(last[4:]) <= set(string.ascii_lowercase + string.digits)
    return (
        all(part and all(is_alphanumeric(c) or c in "_%+-" for c in part) for part in name.replace("'", ".").split("."))
        and labels
        and all(label and all(is_alphanumeric(c) or c == "-" for c in label) for label in labels)
        and (is_encoded or (len(last) > 1 and all(map(is_letter, last))))
    )


def looks_like_ipv4(text):
    parts = text.split(".")
    return len(parts) == 4 and all(0 < len(part) < 4 and set(part) <= set(string.digits) for part in parts)


def looks_like_ipv6(text):
    groups = text.split(":")
    hexadecimal = groups[:-1] if looks_like_ipv4(groups[-1]) else groups
    return (
        3 <= len(groups) <= 8
        and len(groups[0]) == 4
        and text[0] in "23"
        and all(len(group) <= 4 and set(group) <= set(string.hexdigits) for group in hexadecimal)
        and (groups[-1] or text.endswith("::"))
    )


def goes_on(beside):
    """Whether the two characters next to a number, the nearer first, make it part of a longer one or of a word."""
    return beside and (is_alphanumeric(beside[0]) or beside in [f".{digit}" for digit in string.digits])


def is_public(text):
    try:
        return ipaddress.ip_address(text).is_global
    except ValueError:
        return False


def address_at(text, start):
    """The end of the longest address that starts here, and what takes its place."""
    ends = range(len(text), start, -1)
    for end in ends if "@" in text[start:] else ():
        if is_email(text[start:end]):
            return end, "E"
    for end in ends if text[start] in string.digits and not goes_on(text[:start][::-1][:2]) else ():
        found = text[start:end]
        if (looks_like_ipv4(found) or looks_like_ipv6(found)) and not goes_on(text[end : end + 2]):
            return end, "IP" if is_public(found) else found
    return start + 1, text[start]


def plainly_masked(text):
    start, pieces = 0, []
    while start < len(text):
        start, piece = address_at(text, start)
        pieces.append(piece)
    return "".join(pieces)
