"""Runs the real command, and kills it with all its workers just before or after a chosen rename.

Usage: killing.py PATTERN N before|after ARGUMENTS...
"""

import os
import re
import sys
from contextlib import suppress

import psutil

from shardwright.cli import main

if __name__ == "__main__":
    pattern, nth, moment = re.compile(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    del sys.argv[1:4]
    build, seen = psutil.Process(), 0

    def deadly(rename):
        def wrapped(source, target):
            global seen
            seen += (matches := bool(pattern.search(str(target))))
            if not (matches and seen == nth) or moment == "after":
                rename(source, target)
            if matches and seen == nth:
                everyone = [build, *build.children(recursive=True)]
                for process in sorted(everyone, key=lambda process: process.pid == os.getpid()):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()

        return wrapped

    os.replace, os.rename = deadly(os.replace), deadly(os.rename)  # forked workers inherit these
    main()
