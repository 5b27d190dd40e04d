"""The real client, in a child process, against the stand-in."""

import json

import pytest

from support.loading import counting, flat, plain_llmc, run_python, start_python
from support.shards import documents, save

pytestmark = pytest.mark.slow

URL = "hf://datasets/lab/web"


@pytest.fixture
def environment(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("SHARDWRIGHT_CACHE")
    return hub.environment(tmp_path / "home")


def shards(folder, first=0):
    save(folder, "npy", [documents(part.tolist()) for part in counting([100] * 7, first)])
    return folder


def test_a_private_repository_through_paging_rate_limits_a_cut_download_and_a_new_commit(hub, environment, tmp_path):
    code = """
import json, sys
import shardwright as sw
ranks = [sw.TokenLoader(sys.argv[1], 1, 5, rank, 2) for rank in range(2)]
rows = sw.open(sys.argv[1])
print("open", flush=True)
input()
batches = [loader.next_batch()[0].tolist() for _ in range(69) for loader in ranks]
print(json.dumps([batches, int(rows[6]["input_ids"][0]), int(sw.open(sys.argv[1])[6]["input_ids"][0])]))
"""
    hub.token = "hf_only_for_tests"
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text(hub.token)
    hub.commit("lab/web", shards(tmp_path / "old"))
    for part in ("/revision/", "cursor=3", "/shard_train_000001.npy"):
        hub.limit_rate(part)
    hub.cut_download("shard_train_000002.npy")

    with start_python(code, URL, environment=environment, stdin=-1) as child:
        assert child.stdout.readline() == "open\n"
        hub.commit("lab/web", shards(tmp_path / "new", 5000))
        batches, pinned, newest = json.loads(child.communicate("\n")[0])
    assert (flat(batches), pinned, newest) == (list(range(690)), 600, 5600)
    assert hub.pending_faults == []
    # Two ranks and the rows share each download. One was cut, and one is of the new commit.
    assert sorted(int(name[-10:-4]) for name in hub.downloads) == [0, 1, 2, 2, 3, 4, 5, 6, 6]
    assert len(list(tmp_path.glob("home/assets/shardwright/shard-*/files/*.npy"))) == 8


def test_another_writers_shards_in_a_folder_of_a_branch(hub, environment, tmp_path):
    code = """
import json, sys
import shardwright as sw
print(json.dumps(sw.TokenLoader(sys.argv[1], 2, 5, start_step=33).next_batch()[0].tolist()))
"""
    plain_llmc(tmp_path / "repo/gpt2", [100] * 8, number=1)
    plain_llmc(tmp_path / "repo/gpt2", [100], 5000, name="web_val_{:06d}.bin")
    hub.commit("lab/web", {"README.md": b"Tokens are on a branch."})
    hub.commit("lab/web", tmp_path / "repo", branch="tokens")
    assert flat(run_python(code, f"{URL}@tokens/gpt2", environment=environment)) == list(range(330, 340))
    assert "gpt2/web_train_000004.bin" in hub.downloads
    assert set(hub.downloads) <= {f"gpt2/web_train_00000{number}.bin" for number in (4, 5, 6)}
    assert sum("/resolve/" in path and "000008" in path for _, path, _ in hub.requests) == 1


def test_what_the_hubs_own_cache_holds_is_not_downloaded_again_and_reads_offline(hub, environment, tmp_path):
    code = """
import json, sys, huggingface_hub
import shardwright as sw
huggingface_hub.snapshot_download("lab/web", repo_type="dataset")
print(json.dumps(sw.TokenLoader(sys.argv[1], 1, 699).next_batch()[0].tolist()))
"""
    hub.commit("lab/web", shards(tmp_path / "out"))
    assert flat(run_python(code, URL, environment=environment)) == list(range(699))
    assert len(hub.downloads) == 7
    hub.requests.clear()
    offline = environment | {"HF_HUB_OFFLINE": "1", "SHARDWRIGHT_CACHE": str(tmp_path / "empty")}
    assert flat(run_python(code, URL, environment=offline)) == list(range(699))
    assert hub.requests == []


def test_each_fault_is_one_clear_error(hub, environment, tmp_path):
    code = """
import json, sys
import shardwright as sw
messages = []
for url in sys.argv[1:]:
    try:
        sw.TokenLoader(url, 1, 5).next_batch()
    except sw.ShardwrightError as error:
        messages.append(str(error))
print(json.dumps(messages))
"""
    first = shards(tmp_path / "out") / "shard_train_000000.npy"
    first.write_bytes(first.read_bytes()[:-2] + b"xx")
    hub.commit("lab/web", tmp_path / "out")
    hub.commit("lab/empty", {"README.md": b"Nothing yet."})
    faults = {
        "hf://datasets/lab/other": "no such repository, or it is private",
        f"{URL}@nightly": "no such revision",
        "hf://datasets/lab": "write it as hf://datasets/OWNER/NAME",
        "hf://datasets/lab/empty": "no shards for the split 'train'",
        URL: "shard_train_000000.npy is damaged",
    }
    for message, expected in zip(run_python(code, *faults, environment=environment), faults.values(), strict=True):
        assert expected in message
