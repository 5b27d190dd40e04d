"""Small helpers for tests that run whole builds."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

import shardwright as sw

TOKENIZER = Path(__file__).parents[2] / "pipelines" / "example" / "tokenizer.json"
COMMAND = [sys.executable, "-m", "shardwright"]


def folder_in_memory():
    """For property tests of what a build decides. On a disk, hundreds of tiny builds mostly wait for `fsync`."""
    return tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


def write_jsonl(path, records):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def write_recipe(folder, name="recipe.yaml", **keys):
    """A recipe file that reads `raw` and writes to `out`, unless the keys say otherwise."""
    keys = {"inputs": "raw"} | keys | {"output": {"path": "out"} | keys.get("output", {})}
    path = Path(folder) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(keys, sort_keys=False))
    return path


def quick_recipe(folder, threads, **keys):
    keys = {"inputs": "raw"} | keys | {"output": {"path": "out"} | keys.get("output", {})}
    recipe = sw.Recipe(**keys | {"run": {"executor": threads, "workers": 1} | keys.get("run", {})})
    recipe._folder = str(folder)
    return recipe


def quick_build(folder, repair=False, **keys):
    """Build in this process, with no workers to start. Paths and defaults are as for `write_recipe`."""
    with ThreadPoolExecutor(1) as threads:
        return sw.build(quick_recipe(folder, threads, **keys), repair=repair)


def quick_build_of(recipe_file):
    """Build a recipe file in this process."""
    with ThreadPoolExecutor(1) as threads:
        return sw.build(sw.Recipe.from_file(recipe_file, {"run.executor": threads}))


def built_from(recipe_file):
    """The records that a recipe file gives."""
    return list(sw.open(quick_build_of(recipe_file).path))


def shardwright(*arguments, status=0, **options):
    """Run the real command, and check its exit status."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stderr
    assert status != 0 or "Traceback" not in done.stderr
    return done


def build_json(recipe, *arguments, **options):
    return json.loads(shardwright("build", recipe, "--json", *arguments, **options).stdout)


def tree(folder):
    """Every file's bytes, by relative path."""
    folder = Path(folder)
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def manifest_of(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())


def jsonl_chunks(folder):
    """The records of an uncompressed `jsonl` output: for each split, a list for each chunk."""
    splits = {}
    for chunk in manifest_of(folder)["chunks"]:
        lines = (Path(folder) / chunk["file"]).read_bytes().splitlines()
        splits.setdefault(chunk["split"], []).append([json.loads(line) for line in lines])
    return splits


def warnings_in(capture):
    """Those that builds have printed since pytest's `capture` was last read."""
    return [line for line in capture.readouterr().err.splitlines() if "warning" in line]
