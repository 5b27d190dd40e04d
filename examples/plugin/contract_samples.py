"""What Shardwright's contract tests need to know of this plug-in. A format needs nothing.

With the plug-in installed, run this in a checkout of Shardwright:

    PYTHONPATH=examples/plugin pytest -p contract_samples tests/{sources,steps,formats}/test_contract.py
"""

import pytest


@pytest.fixture
def fortune_writer():
    return lambda path, texts: path.write_bytes("".join(f"{text}\n%\n" for text in texts).encode())


@pytest.fixture
def count_words_options():
    return {"field": "text"}
