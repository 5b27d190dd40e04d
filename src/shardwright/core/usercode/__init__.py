"""The user's functions: what they are made of, and how exactly that reaches the workers.

`capture` follows a function to everything it uses. One walk gives both the fingerprint and the list
of what is sent, so the code that runs is the code that was fingerprinted.
"""

from shardwright.core.usercode.captured import Captured, capture, dumps, dumps_data, first_release_fingerprint
from shardwright.core.usercode.code import used_by
from shardwright.core.usercode.files import Watched, digest_files, namesakes
from shardwright.core.usercode.fingerprint import fingerprint
from shardwright.core.usercode.late_imports import ImportedFile, ImportWatch, file_digest
from shardwright.core.usercode.libraries import versions
from shardwright.core.usercode.pickling import HoldsUserCode, loads
from shardwright.core.usercode.targets import callable_of, name_of, report, resolve

__all__ = [
    "Captured",
    "HoldsUserCode",
    "ImportWatch",
    "ImportedFile",
    "Watched",
    "callable_of",
    "capture",
    "digest_files",
    "dumps",
    "dumps_data",
    "file_digest",
    "fingerprint",
    "first_release_fingerprint",
    "loads",
    "name_of",
    "namesakes",
    "report",
    "resolve",
    "used_by",
    "versions",
]
