import pytest

from shardwright.core.storage import locate


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://user:SECRET@host/a/b.jsonl", "https://host/a/b.jsonl"),
        ("https://SECRET@host:8443/a/b.jsonl", "https://host:8443/a/b.jsonl"),
        ("https://user:SE/C@RET@host/a/b.jsonl", "https://host/a/b.jsonl"),
        ("https://host/a/b.jsonl?sig=SECRET/x@y#part", "https://host/a/b.jsonl"),
        ("http://host:80/a@1/b.jsonl", "http://host:80/a@1/b.jsonl"),
        ("http://[::1]:80/a@1/b.jsonl", "http://[::1]:80/a@1/b.jsonl"),
        ("s3://key:SEC/RET@bucket/a/b.jsonl", "s3://bucket/a/b.jsonl"),
        ("s3://bucket/a/b.jsonl?secret_key=SECRET", "s3://bucket/a/b.jsonl"),
        ("s3://bucket/a:1@?/b.jsonl", "s3://bucket/a:1@?/b.jsonl"),
        ("hf://datasets/owner/name@v1/b.jsonl", "hf://datasets/owner/name@v1/b.jsonl"),
    ],
)
def test_what_is_shown_holds_no_credential(url, shown):
    file = locate(url)
    assert (str(file), repr(file), file.name) == (shown, f"{type(file).__name__}({shown!r})", "b.jsonl")
    assert file.parent / file.name == file
    assert file.parent.contains(file)
    assert not file.contains(file.with_name("b.jsonl.gz"))


def test_going_up_ends_at_the_bucket():
    assert locate("s3://bucket/a").parent.parent == locate("s3://bucket/")
