"""What AWS and other stores do that the tests' own server does not. The proxy plays their part."""

import pytest

import shardwright as sw
from shardwright.cli.verifying import verify
from shardwright.core.storage import lease, locate
from shardwright.engine.gc import collect
from support.building import build_json, quick_build, tree, write_jsonl, write_recipe
from support.s3 import download, s3_server, upload

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_pauses")]


def write_input(folder, url, files=2):
    for number in range(files):
        write_jsonl(folder / f"raw/{number}.jsonl", ({"n": 30 * number + row} for row in range(30)))
    upload(folder / "raw", url)


def build_open_and_collect(folder, inputs, path, mode):
    for rows in (20, 20 if mode == "append" else 25):
        result = quick_build(folder, inputs=inputs, output={"path": path, "mode": mode}, chunk={"rows": rows})
    assert download(result.path) == tree(quick_build(folder, output={"mode": mode}, chunk={"rows": rows}).path)
    assert collect(locate(path), 1, False)[-1].startswith(f"removed {int(mode == 'versions')} version")
    verify(locate(path), 1)
    assert [row["n"] for row in sw.open(path)] == list(range(60))


@pytest.mark.parametrize("may_list_all", [False, True])
def test_a_policy_for_one_folder_is_enough_to_read_it(tmp_path, bucket, proxy, may_list_all):
    proxy.policy, proxy.may_list_all = "team/docs/", may_list_all
    with pytest.raises(sw.RecipeError, match="there is no file or folder at"):
        quick_build(tmp_path, inputs=f"{bucket}/team/docs")
    write_input(tmp_path, docs := f"{bucket}/team/docs")
    for inputs in (docs, f"{docs}/", f"{docs}/*.jsonl", {"path": docs, "format": "jsonl"}):
        assert quick_build(tmp_path, inputs=[inputs]).rows == 60
    proxy.policy = "team/shards/"
    upload(quick_build(tmp_path).path, f"{bucket}/team/shards")
    assert len(sw.open(f"{bucket}/team/shards")) == 60


@pytest.mark.parametrize(("path", "mode"), [("", "versions"), ("/out", "replace"), ("/out", "append")])
def test_a_policy_for_one_folder_is_enough_to_build_in_it(tmp_path, bucket, proxy, path, mode):
    proxy.policy = "team/docs/"
    write_input(tmp_path, f"{bucket}/unused")
    build_open_and_collect(tmp_path, "raw", f"{bucket}/team/docs{path}", mode)


@pytest.mark.parametrize("may_list_all", [False, True])
def test_what_a_policy_hides_is_never_taken_for_missing(tmp_path, bucket, proxy, may_list_all):
    proxy.policy, proxy.may_list_all = "team/docs/", may_list_all
    write_input(tmp_path, f"{bucket}/team/other")
    for inputs in (f"{bucket}/team/other", f"{bucket}/team/other/0.jsonl"):
        with pytest.raises(sw.ShardwrightError, match=r"team/other.*AccessDenied.*the bucket's policy"):
            quick_build(tmp_path, inputs=inputs)
    with pytest.raises(sw.ShardwrightError, match=r"team/docs\.work.*AccessDenied"):
        quick_build(tmp_path, output={"path": f"{bucket}/team/docs", "mode": "replace"})


@pytest.mark.parametrize("mode", ["versions", "append"])
def test_a_directory_bucket_holds_inputs_and_outputs(tmp_path, proxy, monkeypatch, mode):
    monkeypatch.setenv("AWS_S3_DISABLE_EXPRESS_SESSION_AUTH", "true")  # the server has no sessions
    write_input(tmp_path, (bucket := s3_server().new_bucket("--use1-az4--x-s3")) + "/raw")
    build_open_and_collect(tmp_path, f"{bucket}/raw", f"{bucket}/out", mode)
    assert [name for name, _ in locate(f"{bucket}/raw").walk_from("0.jsonl")] == ["1.jsonl"]


def test_a_workers_first_request_is_tried_again_after_time_outs(tmp_path, bucket, proxy, monkeypatch):
    write_input(tmp_path, f"{bucket}/raw", files=1)
    monkeypatch.setenv("FSSPEC_S3", '{"config_kwargs": {"read_timeout": 2}}')
    proxy.fail("stall", "get", key="raw/0.jsonl", times=2)
    assert build_json(write_recipe(tmp_path, inputs=f"{bucket}/raw"), "--workers", 1)["rows"] == 30
    assert proxy.faults() == {"stall": 2}


@pytest.mark.parametrize(("mode", "limits"), [("versions", (64, 20)), ("replace", (70, 22)), ("append", (72, 22))])
def test_a_small_build_makes_few_requests(tmp_path, bucket, proxy, monkeypatch, mode, limits):
    """Half of the first release's are 68 and 20, 74 and 22, 77 and 22. A second worker reads up to 4 blocks again."""
    monkeypatch.setattr(lease, "RENEW_SECONDS", 600)
    write_input(tmp_path, f"{bucket}/raw", files=4)
    output = {"path": f"{bucket}/out", "mode": mode}
    for most in limits:  # from nothing, and then with nothing to do
        proxy.reset()
        assert quick_build(tmp_path, inputs=f"{bucket}/raw", output=output, chunk={"rows": 20}).rows == 120
        assert len(proxy.requests) <= most
