import os
import time
from types import SimpleNamespace

import dagster as dg
import pytest

from shardwright import Recipe
from shardwright.assets import heartbeat
from shardwright.core.storage import locate
from shardwright.engine.build import open_build
from shardwright.pipelines import recipe_definitions, sensors
from shardwright.pipelines.listings import Listing
from support.building import write_jsonl
from support.orchestration import eventually, small_recipe

QUIET = 30


class Watch:
    """A recipe's sensor, ticking by a clock that the test moves."""

    def __init__(self, recipe, instance):
        self.defs, self.instance = recipe_definitions(recipe), instance
        self.cursor, self.now = None, time.time()

    def tick(self, after=QUIET):
        """The run request, or the reason for none."""
        self.now += after
        with dg.build_sensor_context(self.instance, self.cursor, resources=self.defs.resources) as context:
            outcome = self.defs.resolve_sensor_def("docs_sensor").evaluate_tick(context)
        self.cursor = outcome.cursor
        return outcome.skip_message or outcome.run_requests[0]

    def launch(self, request, status="SUCCESS"):
        assert isinstance(request, dg.RunRequest), request
        job = self.defs.resolve_job_def("build_docs")
        run = self.instance.create_run_for_job(job, tags=request.tags, status=dg.DagsterRunStatus[status])
        return run.run_id


@pytest.fixture
def watching(tmp_path, monkeypatch):
    with dg.instance_for_test({"telemetry": {"enabled": False}}) as instance:

        def start(**keys):
            watch = Watch(small_recipe(tmp_path, **keys), instance)
            monkeypatch.setattr(sensors, "time", SimpleNamespace(time=lambda: watch.now))
            return watch

        yield start


@pytest.mark.slow
def test_each_change_starts_one_run(tmp_path, watching):
    watch, extra, keys = watching(), tmp_path / "raw/extra.jsonl", set()
    changes = [
        lambda: None,
        lambda: write_jsonl(extra, [{"n": 1}]),
        lambda: write_jsonl(extra, [{"n": 22}]),
        lambda: extra.rename(tmp_path / "raw/other.jsonl"),
        (tmp_path / "raw/other.jsonl").unlink,
    ]
    for change in changes:
        change()
        assert "being written" in watch.tick()
        run_id = watch.launch(request := watch.tick())
        keys.add(request.run_key)
        assert watch.tick() == f"no input has changed since run {run_id}"
    assert len(keys) == len(changes)


def test_a_changed_list_of_excluded_records_is_a_change(tmp_path):
    recipe = Recipe.from_file(small_recipe(tmp_path, exclude={"field": "n", "values": "list.txt"}))

    def digest(line):
        (tmp_path / "list.txt").write_text(line)
        listing = Listing(started=0)
        assert listing.go_on(recipe, 60)
        return listing.digest

    assert digest("1") != digest("1\n2")


@pytest.mark.slow
def test_a_growing_file_is_waited_for_however_long(tmp_path, watching):
    watch = watching()
    for rows in range(1, 4):
        write_jsonl(tmp_path / "raw/growing.jsonl", [{"n": 1}] * rows)
        assert "being written" in watch.tick(sensors.PATIENCE_SECONDS)
    assert "being written" in watch.tick(QUIET - 1)
    watch.launch(watch.tick(2))


@pytest.mark.slow
def test_steady_uploads_to_a_bucket_cannot_put_a_build_off_for_ever(watching, bucket):
    watch, outcomes = watching(inputs=f"{bucket}/raw"), []
    for number in range(4):
        locate(f"{bucket}/raw/{number}.jsonl").write(b'{"n": 1}\n')
        outcomes.append(isinstance(watch.tick(sensors.PATIENCE_SECONDS * 0.6), dg.RunRequest))
    assert outcomes == [False, False, True, False]


@pytest.mark.slow
def test_sensor_and_schedule_wait_for_a_running_build(tmp_path, watching):
    watch = watching(run={"schedule": "* * * * *"})
    watch.tick()
    with open_build(tmp_path / "docs.yaml"):
        assert "waiting for another build" in watch.tick()
    run_id = watch.launch(watch.tick(), "STARTED")
    (tmp_path / "raw/0.jsonl").unlink()
    watch.tick()
    assert watch.tick() == f"waiting for run {run_id} to end"
    with dg.build_schedule_context(watch.instance) as context:
        assert run_id in watch.defs.resolve_schedule_def("docs_schedule").evaluate_tick(context).skip_message
    watch.instance.report_run_failed(watch.instance.get_run_by_id(run_id))
    watch.launch(watch.tick())


@pytest.mark.slow
def test_a_failed_run_is_tried_again_later_and_only_so_often(tmp_path, watching):
    def fail(request):
        watch.instance.report_run_failed(watch.instance.get_run_by_id(watch.launch(request, "STARTED")))
        watch.now = time.time()
        return request.run_key

    watch = watching()
    watch.tick(-10 * QUIET)
    keys = {fail(watch.tick())}
    for pause in (QUIET, 4 * QUIET):
        assert "trying again in" in watch.tick(pause / 2)
        keys.add(fail(watch.tick(pause)))
    assert len(keys) == 3 and watch.tick(10_000).startswith("3 runs failed")
    (tmp_path / "raw/0.jsonl").unlink()
    watch.tick()
    watch.launch(watch.tick(), "CANCELED")
    assert "was canceled" in watch.tick(10_000)


def test_attached_files_count_and_the_output_does_not(tmp_path, watching):
    write_jsonl(tmp_path / "set/labels.jsonl", [{"file": "a.bin"}])
    (tmp_path / "set/a.bin").write_bytes(b"a")
    watch = watching(inputs={"path": "set/*.jsonl", "attach": {"data": "{file}"}}, output={"path": "set/out"})
    watch.tick()
    watch.launch(watch.tick())
    write_jsonl(tmp_path / "set/out/versions/1/0.jsonl", [{}])
    assert "no input has changed" in watch.tick()
    (tmp_path / "set/a.bin").write_bytes(b"bb")
    assert "being written" in watch.tick()


def test_an_empty_input_is_waited_for_and_a_broken_recipe_fails_the_tick(tmp_path, watching):
    watch = watching(inputs=["raw", "absent/*.jsonl"])
    assert watch.tick() == watch.tick() == f"no file matches {tmp_path}/absent/*.jsonl"
    small_recipe(tmp_path, shufle=True)
    with pytest.raises(dg.Failure, match="did you mean 'shuffle'"):
        watch.tick()
    watch = watching(steps=[{"map": {"function": "later:same"}}])
    with pytest.raises(dg.Failure, match=r"no later\.py"):
        watch.tick()
    (tmp_path / "later.py").write_text("def same(record):\n    return record\n")
    watch.cursor = "edited by someone"
    watch.tick()
    watch.launch(watch.tick())


@pytest.mark.parametrize(
    ("given", "watched", "ignored"),
    [
        (
            "set",
            ["set/a.jsonl", "set/deep/b.jsonl"],
            ["set/.a.jsonl", "set/.git/c.jsonl", "set/out/versions/1/a.jsonl"],
        ),
        ("set/*.jsonl", ["set/a.jsonl"], ["set/a.txt", "set/deep/b.jsonl"]),
        ("set/*/*.jpg", ["set/x/1.jpg", "set/x/1.txt", "set/x/1.jpg.json"], ["set/x/run.log", "set/x/y/1.txt"]),
        ("set/*.bin", ["set/a.bin", "set/a.idx"], ["set/a.log"]),
        ({"path": "set/a.jsonl", "attach": {"x": "pics/{x}"}}, ["set/a.jsonl", "set/pics/1"], ["set/b.jsonl"]),
        (
            {"path": "set", "attach": {"x": ".blobs/{x}"}},
            ["set/a.jsonl", "set/.blobs/1"],
            ["set/.git/1", "set/.blobs/.2"],
        ),
        (
            {"path": "set/**/*.jsonl", "attach": {"x": "../pics/{x}"}},
            ["set/a.jsonl", "set/deep/b.jsonl", "pics/1", "set/pics/deep/2"],
            ["set/other/1", "3"],
        ),
    ],
)
def test_a_listing_in_many_ticks_notices_every_file_that_may_be_read(tmp_path, given, watched, ignored):
    def digest(seconds):
        listing = Listing(started=0)
        while not listing.go_on(recipe, seconds):
            pass
        return listing.digest

    recipe = Recipe.from_file(small_recipe(tmp_path, inputs=[given, "raw/0.jsonl"], output={"path": "set/out"}))
    for name in (*watched, *ignored):
        write_jsonl(tmp_path / name, [{}])
    for name in (*watched, *ignored):
        before = digest(60)
        write_jsonl(tmp_path / name, [{}, {}])
        assert (digest(0) != before) == (name in watched), name


@pytest.mark.slow
def test_ticks_that_run_out_of_time_go_on_in_a_bucket_where_they_stopped(watching, bucket, monkeypatch):
    def decision():
        outcomes = [watch.tick() for _ in range(4)]
        assert all(each.startswith("still listing") for each in outcomes[:3])
        return outcomes[3]

    monkeypatch.setattr(sensors, "LISTING_SECONDS", 0)  # one file in each
    for name in ("a.jpg", "a.txt", "b/c.jpg"):
        locate(f"{bucket}/raw/{name}").write(b"1")
    watch = watching(inputs=f"{bucket}/raw/**/*.jpg")
    assert "(2 files) may still be being written" in decision()
    watch.launch(decision())
    assert "no input has changed" in decision()
    locate(f"{bucket}/raw/a.txt").write(b"2")
    assert "being written" in decision()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "seconds", "end"),
    [("STARTED", 70, "FAILURE"), ("STARTING", 190, "FAILURE"), ("CANCELING", 70, "CANCELED")],
)
def test_the_schedule_ends_a_run_that_has_gone_silent(watching, monkeypatch, status, seconds, end):
    def skip_message(later):
        monkeypatch.setattr(heartbeat, "time", SimpleNamespace(time=lambda: time.time() + later))
        with dg.build_schedule_context(watch.instance) as context:
            return watch.defs.resolve_schedule_def("docs_schedule").evaluate_tick(context).skip_message

    watch = watching(run={"schedule": "* * * * *"})
    run_id = watch.launch(dg.RunRequest(), status)
    assert run_id in skip_message(seconds - 50)
    assert skip_message(seconds) is None and watch.instance.get_run_by_id(run_id).status.name == end


@pytest.mark.slow
def test_a_long_step_keeps_its_run_alive(watching, monkeypatch):
    def last_sign():
        return watch.instance.get_run_record_by_id(run_id).update_timestamp

    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)
    watch = watching()
    run_id = watch.launch(dg.RunRequest(), "STARTED")
    with heartbeat.beating(watch.instance, run_id):
        signs = set()
        eventually(lambda: signs.add(last_sign()) or len(signs) > 2)


@pytest.mark.slow
def test_a_tick_over_100_000_files_is_quick_and_its_cursor_small(tmp_path, watching):
    watch = watching(inputs="many")
    for folder in range(100):
        first = write_jsonl(tmp_path / f"many/{folder}/0.jsonl", [{"n": 1}])
        for number in range(1, 1000):
            os.link(first, f"{first.parent}/{number}.jsonl")
    started = time.process_time()
    assert "100,000 files" in watch.tick()
    assert time.process_time() - started < 20  # Dagster allows 60 s
    assert len(watch.cursor) < 200
