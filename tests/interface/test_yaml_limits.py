"""YAML that is small on disk and huge, endless or deep once it is read."""

import resource

import pytest

import shardwright as sw
from support.building import shardwright

MINIMAL = "inputs: raw\noutput: {path: out}\n"


def nested_aliases(level):
    """Twelve levels, each of which repeats the one before it nine times."""
    levels = [f"&a{n} " + level % ", ".join([f"*a{n - 1}"] * 9) for n in range(1, 13)]
    return f"[&a0 {{k: v}}, {', '.join(levels)}]"


REFUSED = {
    "aliases": (nested_aliases("[%s]"), "the aliases repeat more than 1,000,000 values"),
    "merges": (nested_aliases("{<<: [%s]}"), "the aliases repeat more than 1,000,000 values"),
    "long text": (f"[&a {'x' * 50_000}{', *a' * 5_000}]", "the aliases repeat more than 1,000,000 values"),
    "cyclic list": ("&a [*a]", "the alias *a is inside the value that it stands for"),
    "cyclic merge": ("&a {<<: *a}", "the alias *a is inside the value that it stands for"),
    "deep": ("[" * 20_000 + "]" * 20_000, "nested more than 100 deep"),
    "deep by aliases": (f"[&a0 x{''.join(f', &a{n + 1} [*a{n}]' for n in range(900))}]", "nested more than 100 deep"),
    "no such date": ("2024-13-45", "not a valid timestamp; if it is text, put quotes around it"),
    "long number": ("9" * 5_000, "not a valid int"),
    "wrong tag": ("!!map [1]", "not valid YAML"),
}


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def refusal(tmp_path, text, *arguments):
    (tmp_path / "r.yaml").write_text(text)
    [line] = shardwright("build", "r.yaml", *arguments, status=2, cwd=tmp_path, preexec_fn=capped).stderr.splitlines()
    return line


@pytest.mark.slow
@pytest.mark.parametrize("case", REFUSED)
def test_a_file_is_refused_in_one_line(tmp_path, case):
    value, cause = REFUSED[case]
    line = refusal(tmp_path, f"{MINIMAL}steps: {value}\n")
    assert line.startswith("error: r.yaml: line 3: ")
    assert cause in line


@pytest.mark.slow
@pytest.mark.parametrize("case", ["aliases", "cyclic list", "deep"])
def test_an_override_is_refused_in_one_line(tmp_path, case):
    value, cause = REFUSED[case]
    line = refusal(tmp_path, MINIMAL, "--set", f"steps={value}")
    assert line.startswith("error: --set steps: ")
    assert cause in line


def test_an_override_cannot_nest_without_end(tmp_path):
    (path := tmp_path / "r.yaml").write_text(MINIMAL)
    (cycle := []).append(cycle)
    for overrides in [{".".join("a" * 5_000): 1}, {"steps": cycle}]:
        with pytest.raises(sw.RecipeError, match="nested more than 100 deep"):
            sw.Recipe.from_file(path, overrides)


def test_aliases_work_and_an_override_changes_only_the_place_that_it_names(tmp_path):
    (path := tmp_path / "r.yaml").write_text("inputs: [&a {path: a}, *a, {<<: *a}]\noutput: {path: out}\n")
    assert [each.path for each in sw.Recipe.from_file(path, {"inputs.1.path": "b"}).inputs] == ["a", "b", "a"]
