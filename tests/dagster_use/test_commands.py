"""Dagster's own command: on an installed copy, on the example, and in the CI workflow."""

import os
import shutil
import subprocess
import sysconfig
import venv

import pytest
import yaml

import shardwright as sw
from support.building import build_json, tree, write_jsonl
from support.orchestration import EVERYTHING, MATERIALIZE, PROGRAMS, TOP, dagster, small_recipe

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture
def project(tmp_path):
    """A copy of what is packaged, since building a wheel writes beside the sources."""
    copy = tmp_path / "project"
    for name in ("src", "assets", "pipelines", "resources"):
        shutil.copytree(TOP / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(TOP / name, copy)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_both_commands_outside_the_checkout(tmp_path, project, origin):
    home, work = tmp_path / "venv", tmp_path / "work"
    work.mkdir()
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    (packages,) = home.glob("lib/*/site-packages")
    # The dependencies, without the editable install: a path in a .pth file has its own .pth files ignored.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--disable-pip-version-check"]
    if origin == "wheel":
        run(python, "-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, project)
        (source,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", project]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
            run(*git, *arguments)
        source = f"git+{project.as_uri()}"
    run(python, "-m", "pip", "install", *offline, "--ignore-installed", source)
    shutil.rmtree(project)
    assert run(python, "-c", "import shardwright; print(shardwright.__file__)", cwd=work).startswith(str(packages))

    installed = tree(packages).keys()
    run(python, "-m", "dagster", *EVERYTHING, cwd=work)
    assert tree(packages).keys() == installed

    example = packages / "shardwright/pipelines/example/example.yaml"
    run(home / "bin/shardwright", "build", example, "--set", f"output.path={work / 'direct'}", cwd=work)
    assert tree(work / "shards/example/latest") == tree(work / "direct/latest") != {}


def test_the_command_builds_one_chunk_partition_alone(tmp_path):
    def materialize(*arguments, status=0):
        env = os.environ | {"SHARDWRIGHT_RECIPES": "."}
        return dagster(*MATERIALIZE, "--select", *arguments, status=status, cwd=tmp_path, env=env)

    recipe = small_recipe(tmp_path)
    materialize("*docs/chunk_plan", "--partition-range", "00...15")
    assert "chunks: 2 built" in materialize("docs/chunks", "--partition", "03")
    assert "partitions 00, 01, 02, 04" in materialize("docs/index", status=1)
    rest = build_json(recipe)
    assert (rest["pieces_built"], rest["chunks_built"], rest["chunks_reused"]) == (0, 18, 2)


def test_the_example_puts_a_recipe_between_two_other_assets(tmp_path):
    selection = ["--select", "*", "--partition-range", "00...15"]
    log = dagster("asset", "materialize", "-f", TOP / "examples/dagster_definitions.py", *selection, cwd=tmp_path)
    assert log.index("'checksums' on 'sums/index' passed") < log.index("training on 360 rows")
    assert len(sw.open(tmp_path / "shards/sums", split="val")) == 40


def test_the_example_script_prints_a_few_lines_and_its_dataset_can_be_repaired(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/install").symlink_to(shutil.which("true"))  # the tests' own environment is installed
    (tmp_path / ".venv").symlink_to(PROGRAMS.parent)
    shown = run(shutil.copy(TOP / "scripts/example", tmp_path / "scripts"), cwd=tmp_path)
    wanted = ["raw_inputs: 3 files", "pieces: 3 built", "chunks: 6 built", "published", "val: 1 chunk", "Try next"]
    assert len(shown.splitlines()) < 20 and all(each in shown for each in wanted), shown

    whole, shard = tree(tmp_path / "shards/example/latest"), next(tmp_path.glob("shards/example/latest/*.npy"))
    shard.chmod(0o644)
    shard.write_bytes(bytes(shard.stat().st_size))
    dagster("job", "execute", "-m", "shardwright.pipelines.definitions", "-j", "repair_example", cwd=tmp_path)
    assert tree(tmp_path / "shards/example/latest") == whole and not (TOP / "pipelines/example/shards").exists()


def run_workflow(checkout, saved):
    """The workflow's own scripts, with a folder for GitHub's cache. Returns the failed step, and the log."""
    job = yaml.safe_load((TOP / "examples/github_workflow.yml").read_text())["jobs"]["build"]
    env = os.environ | job["env"] | {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
    failed, log = None, ""
    for step in job["steps"]:
        action = step.get("uses", "")
        if failed and step.get("if") != "always()":
            continue
        if "cache/restore" in action and saved.exists():
            shutil.copytree(saved, checkout / step["with"]["path"])
        elif "cache/save" in action:
            shutil.rmtree(saved, ignore_errors=True)
            shutil.copytree(checkout / step["with"]["path"], saved)
        elif "run" in step and step["name"] != "Install":
            done = subprocess.run(["bash", "-ec", step["run"]], cwd=checkout, env=env, capture_output=True, text=True)
            failed, log = step["name"] if done.returncode else None, log + done.stdout + done.stderr
    return failed, log


def test_the_workflow_keeps_its_cache_and_fails_on_another_digest(tmp_path):
    digest = sw.build(small_recipe(tmp_path / "laptop", shuffle=False, on_bad_record="skip")).digest
    for name in ("first", "second"):
        small_recipe(tmp_path / name / "recipes", shuffle=False, on_bad_record="skip")
        (tmp_path / name / "recipes/docs.digest").write_text(digest + "\n")
    failed, log = run_workflow(tmp_path / "first", tmp_path / "saved")
    assert failed is None and "pieces: 20 built, 0 reused" in log, log

    write_jsonl(tmp_path / "second/recipes/raw/later.jsonl", [{"n": 40, "text": "later"}])
    failed, log = run_workflow(tmp_path / "second", tmp_path / "saved")
    assert failed == "Compare the digest" and f"not {digest}" in log, log
    assert "pieces: 1 built, 20 reused" in log and "chunks: 1 built, 20 reused" in log
