import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from shardwright.cli import command_line
from support.needs import need
from support.recipe_schema import recipe_schema
from support.tokenizing import GPT2, SMOL

TOP = Path(__file__).parents[2]
PAGES = [TOP / "README.md", *sorted((TOP / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)(?: file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(TOP)))


@pytest.mark.slow
@pages
def test_the_blocks_of_a_page_run(page, tmp_path):
    if any(model in page.read_text() for model in (GPT2, SMOL)):
        need("hub")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for excused, language, name, text in BLOCK.findall(page.read_text()):
        if name:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        elif language in ("python", "sh") and not excused:
            (script := tmp_path / f"block.{language[:2]}").write_text(text)
            command = [sys.executable, script] if language == "python" else ["bash", "-euo", "pipefail", script]
            done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, text + done.stderr


@pages
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.slow
def test_the_json_schema_is_current_and_judges_recipes_as_the_model_does():
    schema = json.loads((TOP / "docs" / "recipe.schema.json").read_text())
    assert schema == recipe_schema()
    texts = [
        text for page in PAGES for _, language, name, text in BLOCK.findall(page.read_text()) if language == "yaml"
    ]
    texts.append((TOP / "pipelines" / "example" / "example.yaml").read_text())
    recipes = [
        keys for keys in map(yaml.safe_load, texts) if isinstance(keys, dict) and {"inputs", "output"} <= set(keys)
    ]
    assert len(recipes) > 3
    for recipe in recipes:
        jsonschema.validate(recipe, schema)
    for mistake in ({"shufle": True}, {"shuffle": "often"}, {"steps": [{"tokenize": {"feild": "a"}}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(recipes[0] | mistake, schema)


def keys_in(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", {})
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else []:
        yield from keys_in(child)


def test_every_recipe_key_is_documented():
    def undocumented(schema, text):
        return {key for key in keys_in(schema) if not re.search(rf"`{key}[`:]", text)}

    schema = recipe_schema()
    assert undocumented(schema | {"$defs": {}}, (TOP / "docs" / "recipe.md").read_text()) == set()
    assert undocumented(schema, "".join(page.read_text() for page in PAGES)) == set()


def test_every_command_is_documented_with_exactly_its_flags():
    usages = dict(
        re.findall(r"^\| `shardwright (\w+)([^`]*)`", (TOP / "docs" / "commands.md").read_text(), re.MULTILINE)
    )
    documented = {name: set(re.findall(r"--[\w-]+", usage)) for name, usage in usages.items()}
    assert documented == {
        name: {flag for each in command.params for flag in each.opts if flag.startswith("--")}
        for name, command in command_line.commands.items()
    }


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in (TOP / "tests").rglob("*.py"))
    assert [each.name for each in (TOP / "examples").glob("[!_]*") if each.stem not in tests] == []
