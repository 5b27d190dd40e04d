"""What some tests need that a machine may lack, and what happens to them where it does.

A test, or the helper that starts the thing for it, calls `need("browser")`. Where the thing is missing the test is
left out, and the run ends with a list of such tests and the reasons. With SHARDWRIGHT_TESTS=all, as in CI, a test
that would be left out fails instead.
"""

import functools
import importlib.util
import os
import shutil
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import pytest

TOP = Path(__file__).parents[2]
AZURITE = TOP / ".tools/azurite/node_modules/.bin/azurite-blob"


def program(name):
    """The path of a program that scripts/setup put in .tools, or that is on PATH. None if there is none."""
    return shutil.which(name, path=os.pathsep.join([*map(str, TOP.glob(".tools/*/bin")), os.environ["PATH"]]))


def _works(*command):
    return program(command[0]) and subprocess.run(command, capture_output=True).returncode == 0


def unshare(kind):
    """The start of a command that runs in a new namespace of this kind."""
    return ["unshare", *([] if os.geteuid() == 0 else ["--user", "--map-root-user"]), f"--{kind}"]


def _hub_answers():
    import huggingface_hub

    try:
        return huggingface_hub.file_exists("openai-community/gpt2", "tokenizer.json")
    except Exception:  # the client's errors have no common base
        return False


# For each name: whether the machine has it, and what to tell someone whose machine does not.
NEEDS = {
    "s3": (
        lambda: program("weed") and program("openssl"),
        "no S3 server. Put SeaweedFS's `weed` on PATH, or micromamba, which then fetches it. It also takes `openssl`.",
    ),
    "azure": (
        lambda: program("node") and AZURITE.exists(),
        "no Azure server. Put Node.js and npm on PATH, which then fetch Azurite.",
    ),
    "browser": (
        lambda: program("chromium") and program("chromedriver"),
        "no browser. Put `chromium` and `chromedriver` on PATH (Debian: chromium, chromium-driver).",
    ),
    "network namespace": (
        lambda: _works(*unshare("net"), "true"),
        "this user may not make a network namespace, which keeps clusters and cloud clients off the network.",
    ),
    "mount namespace": (
        lambda: _works(*unshare("mount"), "mount", "-t", "tmpfs", "tmpfs", TOP / "tests"),
        "this user may not mount a file system in a namespace of their own.",
    ),
    "torch": (
        lambda: importlib.util.find_spec("torch"),
        "no CPU build of torch. Set PIP_EXTRA_INDEX_URL to PyTorch's index of CPU builds.",
    ),
    "mosaic": (
        (TOP / ".tools/mosaic/installed").exists,
        "no reader for MDS. scripts/setup/mosaic.sh says why.",
    ),
    "transformers": (
        (TOP / ".tools/transformers/installed").exists,
        "no transformers to compare with. scripts/setup/transformers.sh says why.",
    ),
    "hub": (_hub_answers, "the Hugging Face Hub, which has the real tokenizers and models, cannot be reached."),
}


@functools.cache
def _is_here(name):
    return bool(NEEDS[name][0]())


def need(*names):
    """Leave the calling test out, unless this machine has all of these."""
    for name in names:
        if not _is_here(name):
            pytest.skip(NEEDS[name][1], allow_module_level=True)


def _settle(report):
    # torch is imported by tests, by the formats' readers and by child processes, so Python's own error marks its need.
    if report.failed and not _is_here("torch") and "No module named 'torch'" in report.longreprtext + report.capstderr:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, NEEDS["torch"][1])
    if report.skipped and os.environ.get("SHARDWRIGHT_TESTS") == "all":
        report.outcome, report.longrepr = "failed", f"No test may be left out here: {_reason(report)}"
    return report


def _reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _settle((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _settle((yield))


def pytest_terminal_summary(terminalreporter):
    files_by_reason = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", []):
        files_by_reason[_reason(report)][report.fspath, report.when == "collect"] += 1
    if files_by_reason:
        terminalreporter.section("tests that were left out", yellow=True)
    for reason, files in sorted(files_by_reason.items()):
        terminalreporter.line(f"Because: {reason}")
        for (file, is_whole), count in sorted(files.items()):
            terminalreporter.line(f"  {'all' if is_whole else count:>4} in {file}")
