"""S3's own matters: requests, faults, wrong settings and credentials."""

import multiprocessing
import random
import socket
import traceback

import pytest

from shardwright.core.errors import RecipeError, StorageError
from shardwright.core.storage import locate, s3, s3_client
from support.proxy import ALWAYS, FAULTS
from support.s3 import ACCESS_KEY, SECRET_KEY, free_ports, s3_server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_pauses")]

CONTENT = random.Random(0).randbytes(11 << 20)
OPERATIONS = {
    "stat": lambda file: file.stat(),
    "read": lambda file: file.read(),
    "open": lambda file: file.open(),
    "walk": lambda file: file.walk(),
    "children": lambda file: file.children(),
    "write": lambda file: file.write(b"1"),
    "update": lambda file: file.update(lambda _: b"1"),
    "copy": lambda file: file.copy_from(file.with_name("other")),
    "remove": lambda file: file.remove(),
}


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    monkeypatch.setattr(s3, "LARGEST_SINGLE_COPY", 5 << 20)


def refusals(file, match):
    """Every operation's whole report, which must name the file and match."""
    reports = []
    for operation in OPERATIONS.values():
        with pytest.raises(StorageError, match=match) as caught:
            operation(file)
        assert str(file.parent) in str(caught.value)
        reports += traceback.format_exception(caught.value)
    return "".join(reports)


def test_small_operations_take_one_request(bucket, proxy):
    (file := locate(bucket) / "file").write(b"0123456789")
    for name in ("stat", "read", "open", "walk", "children", "write"):
        proxy.reset()
        OPERATIONS[name](file)
        assert len(proxy.requests) == 1, name


def test_streams_read_ahead_only_when_read_in_order(bucket, proxy):
    (file := locate(bucket) / "file").write(CONTENT)
    proxy.reset()
    assert b"".join(file.blocks()) == CONTENT
    assert len(proxy.requests) <= 4
    assert proxy.bytes_down == len(CONTENT)
    proxy.reset()
    with file.open() as stream:
        stream.seek(8 << 20)
        assert stream.read(10) == CONTENT[8 << 20 :][:10]
    assert proxy.bytes_down < 1 << 20


def test_a_stream_never_mixes_two_versions(bucket):
    (file := locate(bucket) / "file").write(CONTENT)
    with file.open() as stream:
        file.write(CONTENT[::-1])
        with pytest.raises(StorageError, match="changed while it was being read"):
            stream.read()


def test_listings_and_removals_go_past_one_page(bucket):
    root = locate(bucket)
    names = sorted(str(number) for number in range(1010))
    for name in names:
        s3_server().client.put_object(Bucket=root.name, Key=f"many/{name}", Body=b"")
    assert (root / "many").children() == sorted((root / "many").walk()) == names
    root.remove()
    assert root.walk() == {}


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize(("size", "copies"), [(1000, 1), (len(CONTENT), 3)])
def test_copies_stay_on_the_server(bucket, proxy, size, copies):
    (source := locate(bucket) / "source").write(CONTENT[:size])
    proxy.reset()
    (target := locate(s3_server().new_bucket()) / "target").copy_from(source)
    assert proxy.counts()["copy"] == copies
    assert max(proxy.bytes_up, proxy.bytes_down) < 3000
    assert target.read() == CONTENT[:size]


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("size", [1000, len(CONTENT)])
def test_passing_faults_change_nothing(bucket, proxy, fault, size):
    root = locate(bucket)
    proxy.fail(fault, times=ALWAYS, every=2 if size == 1000 else 3)
    (root / "a/first").write(CONTENT[:size])
    (root / "second").copy_from(root / "a/first")
    assert root.children() == ["a", "second"]
    (root / "a").remove()
    assert b"".join((root / "second").blocks()) == CONTENT[:size]
    assert {name: status.size for name, status in root.walk().items()} == {"second": size}
    assert proxy.faults()[fault] >= 4


@pytest.mark.usefixtures("small_parts")
def test_a_lost_reply_to_the_end_of_an_upload_in_parts_is_no_failure(bucket, proxy):
    proxy.fail("lost reply", "finish parts")
    (file := locate(bucket) / "file").write(CONTENT)
    assert proxy.faults() == {"lost reply": 1}
    assert file.read() == CONTENT


@pytest.mark.parametrize("fault", ["lost reply", "cut upload", "busy"])
def test_an_update_is_applied_exactly_once(bucket, proxy, fault):
    counter = locate(bucket) / "counter"
    for expected in (b"1", b"2"):  # a creation, then a replacement
        proxy.fail(fault, "put")
        assert counter.update(lambda old: b"%d" % (int(old or 0) + 1)) == counter.read() == expected
    assert proxy.faults() == {fault: 2}


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("size", [1000, len(CONTENT)])
def test_a_lasting_fault_ends_in_one_error_and_keeps_the_old_file(bucket, proxy, size):
    (file := locate(bucket) / "file").write(b"old")
    proxy.fail("cut upload", "put", times=ALWAYS)
    with pytest.raises(StorageError, match=rf"^cannot write {file}: .* broke off \(tried 8 times\)$"):
        file.write(CONTENT[:size])
    assert file.read() == b"old"
    assert "Uploads" not in s3_server().client.list_multipart_uploads(Bucket=file.parent.name)


def test_the_usual_setting_bounds_the_attempts(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    proxy.fail("busy", times=ALWAYS)
    with pytest.raises(StorageError, match="SlowDown"):
        (locate(bucket) / "file").read()
    assert len(proxy.requests) == 3


def test_cleaning_up_after_a_lasting_fault_does_not_wait_it_out_again(bucket, proxy):
    (file := locate(bucket) / "file").write(b"1")
    for attempts in (8, 2, 2):
        proxy.fail("busy", times=attempts)
        with pytest.raises(StorageError, match=f"tried {attempts} times"):
            file.read()
    assert file.read() == b"1"
    proxy.fail("busy", times=7)
    assert file.read() == b"1"


def test_a_missing_bucket_is_named_and_never_created(bucket):
    refusals(locate("s3://no-such-bucket/file"), "the bucket 'no-such-bucket' does not exist")
    with pytest.raises(StorageError, match="does not exist"):
        locate("s3://no-such-bucket").stat()
    assert "no-such-bucket" not in s3_server().bucket_names()


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_are_refused_at_once_and_not_shown(bucket, proxy, monkeypatch, variable):
    (file := locate(bucket) / "file").write(b"1")
    proxy.reset()
    monkeypatch.setenv(variable, wrong := "WRONG" + "CREDENTIAL")
    report = refusals(file, "refused the credentials")
    assert len(proxy.requests) == len(OPERATIONS)
    assert not [secret for secret in (wrong, ACCESS_KEY, SECRET_KEY) if secret in report]


def test_missing_credentials_say_where_they_go(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    refusals(locate(bucket) / "file", "no AWS credentials were found")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    refusals(locate(bucket) / "file", "AWS settings are wrong.*absent")


def test_a_profile_gives_credentials(bucket, monkeypatch, tmp_path):
    settings = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
    (tmp_path / "config").write_text("[profile data]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "data")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    (file := locate(bucket) / "file").write(b"1")
    assert file.read() == b"1"


def test_a_dead_endpoint_is_named_without_its_password(bucket, monkeypatch):
    [port] = free_ports(1)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    refusals(locate(bucket) / "file", f"cannot connect to http://127.0.0.1:{port}")
    password = "hunter" + "2"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://user:{password}@127.0.0.1:{port}")
    with pytest.raises(StorageError, match=f"http://127.0.0.1:{port}") as caught:
        (locate(bucket) / "file").stat()
    assert password not in "".join(traceback.format_exception(caught.value))


def test_a_silent_endpoint_is_asked_only_twice(bucket, monkeypatch):
    monkeypatch.setattr(s3_client, "_FIRST_REPLY_SECONDS", 0.8)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(StorageError, match=r"does not answer \(tried 2 times\)"):
            (locate(bucket) / "file").stat()


def test_an_unknown_certificate_is_refused(secure_bucket, monkeypatch):
    monkeypatch.delenv("AWS_CA_BUNDLE")
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(StorageError, match=r"no secure connection.*AWS_CA_BUNDLE"):
        (locate(secure_bucket) / "file").stat()


def test_credentials_in_the_url_are_refused(bucket):
    with pytest.raises(RecipeError, match=r"^s3://data/file: credentials go in the usual AWS settings"):
        locate("s3://key:se/cret@data/file").stat()


def test_a_location_works_on_both_sides_of_a_fork(bucket):
    (file := locate(bucket) / "file").write(b"parent")
    child = multiprocessing.get_context("fork").Process(target=file.write, args=(b"child",), daemon=True)
    child.start()
    child.join(60)
    assert (child.exitcode, file.read()) == (0, b"child")
