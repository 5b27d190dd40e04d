"""Tokenizers by name, with the real client and a Hub on the loopback interface."""

import json

import huggingface_hub
import pytest

from shardwright.core import digests
from shardwright.core.errors import RecipeError, StorageError
from support.loading import run_python
from support.steps import prepare, run_step
from support.tokenizing import ROOT, SMALL

TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
CONFIG = {"chat_template": TEMPLATE, "bos_token": "<|endoftext|>"}
FILES = {"tokenizer.json": SMALL.read_bytes(), "tokenizer_config.json": json.dumps(CONFIG).encode()}
TOKENIZE, CHAT = ({name: {"tokenizer": "me/small"}} for name in ("tokenize", "chat"))
PROGRAM = """
import json, sys
sys.path.append(sys.argv[2])
from support.steps import prepare
results = [prepare(step).fingerprint for step in json.loads(sys.argv[1])]
print(json.dumps([results, sorted({"tokenizers", "gigatoken"} & set(sys.modules))]))
"""


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def first_id(**options):
    step = {"chat": {"tokenizer": "me/small", "template": TEMPLATE, "train_on": "all"} | options}
    return run_step(step, [{"messages": [{"role": "user", "content": "Tea?"}]}]).records[0]["input_ids"][0]


@pytest.mark.slow
def test_a_cached_commit_needs_no_request_and_no_engine(hub):
    commit = hub.commit("me/small", FILES)
    steps = [{name: {"tokenizer": "me/small", "revision": commit}} for name in ("tokenize", "chat")]
    first = [prepare(step).fingerprint for step in steps]
    assert first[0] == digests.of_bytes(SMALL.read_bytes())
    hub.requests.clear()
    assert run_python(PROGRAM, json.dumps(steps), ROOT / "tests") == [first, []]
    assert hub.requests == []


def test_the_files_beside_a_tokenizer_are_of_its_commit(hub):
    commit = hub.commit("me/small", FILES)
    prepare(CHAT)
    beside = [path for _, path, _ in hub.requests if not path.endswith("/tokenizer.json")]
    assert {path.partition("/resolve/")[2].split("/")[0] for path in beside} == {commit}


def test_offline_a_cached_copy_serves_and_anything_else_is_named(hub, go_offline):
    hub.commit("me/small", FILES)
    first = [prepare(step).fingerprint for step in (TOKENIZE, CHAT)]
    go_offline()
    assert [prepare(step).fingerprint for step in (TOKENIZE, CHAT)] == first
    with pytest.raises(StorageError, match=r"tokenizer\.json of me/other: it is not cached, and the Hub cannot be"):
        prepare({"tokenize": {"tokenizer": "me/other"}})


def test_offline_a_config_that_is_not_cached_does_not_count_as_absent(hub, go_offline):
    hub.commit("me/small", FILES)
    prepare(TOKENIZE)
    go_offline()
    with pytest.raises(StorageError, match=r"tokenizer_config\.json of me/small: it is not cached"):
        first_id()


def test_offline_a_downloaded_model_tells_which_files_it_lacks(hub, go_offline):
    hub.commit("me/small", FILES)
    huggingface_hub.snapshot_download("me/small", endpoint=hub.url)
    go_offline()
    assert first_id() == 0


def test_a_wrong_name_is_one_clear_error(hub):
    hub.commit("me/small", FILES)
    hub.commit("me/weights", {"README.md": b""})
    for options, message in [
        ({"tokenizer": "me/smal"}, "'me/smal' is neither a file nor a model.*no such repository"),
        ({"tokenizer": "me/small", "revision": "v9"}, "'me/small' .* has no such revision"),
        ({"tokenizer": "me/weights"}, "'me/weights' has no tokenizer.json on the Hub"),
    ]:
        with pytest.raises(RecipeError, match=message):
            prepare({"tokenize": options})
