"""A change to a function, or to anything that it uses, is never served stale; nothing else counts as one."""

import functools
import importlib
import os
import py_compile
import shutil
import subprocess
import sys
import textwrap

import cloudpickle
import numpy as np
import pytest

import shardwright as sw
from shardwright.core.errors import RecipeError
from support.building import TOKENIZER, quick_build, write_jsonl
from support.steps import prepare, run_step

TESTS = os.path.dirname(os.path.dirname(__file__))

# Each is a project whose `mine:f` gives whatever stands in for VALUE.
PROJECTS = {
    "body": {"mine": "def f(_): return VALUE"},
    "global": {"mine": "LIMIT = VALUE\ndef f(_): return LIMIT"},
    "default": {"mine": "def f(_, a=VALUE, *, b=0): return a + b"},
    "lambda": {"mine": "g, f = lambda _: 0, lambda _: VALUE"},
    "closure": {"mine": "def make(n): return lambda _: n\nf = make(VALUE)"},
    "partial": {"mine": "from functools import partial\nf = partial(lambda n, _: n, VALUE)"},
    "recursion": {"mine": "def g(n): return f(n - 1)\ndef f(n): return VALUE if n < 0 else g(n)"},
    "from import": {"mine": "from helpers import g\ndef f(_): return g()", "helpers": "def g(): return VALUE"},
    "two modules away": {
        "mine": "import helpers\ndef f(_): return helpers.g()",
        "helpers": "import deep\ndef g(): return deep.N",
        "deep": "N = VALUE",
    },
    "import inside": {"mine": "def f(_):\n from helpers import N\n return N", "helpers": "N = VALUE"},
    "dotted import inside": {
        "mine": "def f(_):\n import pkg.sub.deep\n return pkg.sub.deep.N",
        "pkg/sub/deep": "N = VALUE",
    },
    "star import": {"mine": "from helpers import *\ndef f(_): return N", "helpers": "N = VALUE"},
    "relative import": {
        "mine": "from pkg.a import f",
        "pkg/__init__": "",
        "pkg/a": "def f(_):\n from . import b\n return b.g()",
        "pkg/b": "from .c import N\ndef g(): return N",
        "pkg/c": "N = VALUE",
    },
    "circular import": {
        "mine": "import other\nN = VALUE\ndef f(_): return other.g()",
        "other": "import mine\ndef g(): return mine.N",
    },
    "import_module": {
        "mine": "import importlib\nNAME = 'helpers'\ndef f(_): return importlib.import_module(NAME).N",
        "helpers": "N = VALUE",
    },
    "getattr": {"mine": "import helpers\ndef f(_): return getattr(helpers, 'n'.upper())", "helpers": "N = VALUE"},
    "globals()": {"mine": "N = VALUE\ndef f(_): return globals()['n'.upper()]"},
    "a library's name": {"mine": "from tokenize import N\ndef f(_): return N", "tokenize": "N = VALUE"},
    "a library's submodule": {
        "mine": "import xml.dom.minidom\n"
        "def f(_): return int(xml.dom.minidom.parseString('<a>VALUE</a>').firstChild.firstChild.data)"
    },
    "base class": {
        "mine": "from base import Base\nclass Mine(Base):\n def __call__(self, _): return super().get()\nf = Mine()",
        "base": """
            import abc, functools
            class Base(abc.ABC):
                @functools.cached_property
                def cached(self): return self.made()
                @classmethod
                def made(cls): return VALUE
                def get(self): return self.cached
        """,
    },
    "dataclass and enum": {
        "mine": """
            from __future__ import annotations
            import dataclasses, enum, typing
            Pair = typing.NamedTuple("Pair", [("a", int)])
            class Kind(enum.Enum):
                A = VALUE
                B = 0
            @dataclasses.dataclass(frozen=True)
            class Options:
                kinds: frozenset[Kind] = frozenset(Kind)
                words: frozenset[str] = frozenset("abcdefg")
                def get(self, _): return Pair(sum(kind.value for kind in self.kinds)).a
            f = Options().get
        """
    },
    "an enum member's attribute": {
        "mine": "from kinds import Kind\ndef f(_): return Kind.A.weight",
        "kinds": """
            import enum
            class Kind(enum.Enum):
                A = SAME = "a", VALUE
                def __new__(cls, name, weight):
                    member = object.__new__(cls)
                    member._value_, member.weight = name, weight
                    return member
        """,
    },
    "pydantic": {"mine": "import pydantic\nclass C(pydantic.BaseModel):\n n: int = VALUE\ndef f(_): return C().n"},
    "lru_cache": {"mine": "import functools\n@functools.lru_cache\ndef f(n): return VALUE if n < 0 else f(n - 1)"},
    "decorators": {
        "mine": """
            import contextlib, functools
            @contextlib.contextmanager
            def number(): yield VALUE
            def wrapped(inner): return functools.wraps(inner)(lambda *a: inner(*a))
            @wrapped
            def f(_):
                with number() as n: return n
        """
    },
    "everyday globals": {
        "mine": """
            import logging, pathlib, re, threading
            from os import environ
            from random import seed
            import numpy as np
            HERE, LOG, LOCK = pathlib.Path(__file__).parent, logging.getLogger("mine"), threading.Lock()
            WORDS, PATTERN, TABLE = {"a", "b", "c", ("d", "e")}, re.compile("a+"), np.full((2, 2), VALUE)
            def f(_):
                with LOCK: LOG.debug("%s %s %s %s %s", HERE, WORDS, PATTERN, environ.get("X"), seed(1))
                return int(TABLE[1, 1])
        """
    },
    "data frame": {
        "mine": "import pandas as pd\nT = pd.DataFrame({'k': ['a'], 'n': [VALUE]}).set_index('k')\n"
        "def f(_): return int(T.loc['a', 'n'])"
    },
    "singledispatch": {
        "mine": """
            import functools
            @functools.singledispatch
            def g(_): return 0
            g.register(int, lambda _: VALUE)
            def f(n): return g(n)
        """
    },
    "generic class and thread pool": {
        "mine": """
            import concurrent.futures, typing
            POOL = concurrent.futures.ThreadPoolExecutor(1)
            class Box(typing.Generic[typing.TypeVar("T")]):
                n = VALUE
            def f(_): return POOL.submit(Box).result().n
        """
    },
    "global that does not unpickle": {
        "mine": "import jinja2\nT = jinja2.Template('{{ n + VALUE }}')\ndef f(_): return int(T.render(n=0))"
    },
    "global that does not pickle": {
        "mine": "import sqlite3\nDB = sqlite3.connect('')\nDB.execute('create table t as select VALUE')\n"
        "def f(_): return DB.execute('select * from t').fetchone()[0]"
    },
    "a member in a template": {
        "mine": "import helpers\ndef f(_): return int('{c.N}'.format(c=helpers))",
        "helpers": "N = VALUE",
    },
    "getattr as a value": {
        "mine": "import functools, helpers\nget = functools.partial(getattr, helpers)\n"
        "def f(_): return get('n'.upper())",
        "helpers": "N = VALUE",
    },
    "a module's docstring": {"mine": "import helpers\ndef f(_): return int(helpers.__doc__)", "helpers": "'VALUE'"},
    "a generator": {"mine": "N = (VALUE for _ in range(9))\ndef f(_): return next(N)"},
    "an annotation": {
        "mine": """
            import inspect, typing
            Size = typing.Literal[VALUE]
            def tool(size: Size): pass
            def f(_): return inspect.signature(tool).parameters["size"].annotation.__args__[0]
        """
    },
    "subclasses in their order": {
        "mine": """
            class Rule:
                def last(self): return Twice
            class Add(Rule):
                def apply(self, n): return n + VALUE
            class Twice(Rule):
                def apply(self, n): return 2 * n
            def f(_):
                n = 0
                for rule in Rule.__subclasses__():
                    n = rule().apply(n)
                return n // 2
        """
    },
    "a registry of subclasses": {
        "mine": """
            RULES = []
            class Rule:
                def __init_subclass__(cls): RULES.append(cls)
            class Add(Rule):
                n = VALUE
            def f(_): return sum(rule.n for rule in RULES)
        """
    },
    "a metaclass's registry": {
        "mine": """
            RULES = []
            class Listed(type):
                def __init__(cls, *arguments): RULES.append(cls)
            class Add(metaclass=Listed):
                n = VALUE
            def f(_): return sum(rule.n for rule in RULES)
        """
    },
    "file read on import": {
        "mine": "import pathlib\nN = int(pathlib.Path(__file__).with_name('n.py').read_text())\ndef f(_): return N",
        "n": "VALUE",
    },
}


def write(folder, files, value=1):
    for name, text in files.items():
        path = folder / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).replace("VALUE", str(value)))
        os.utime(path, (1, 1))  # the same size and time, so a .pyc would pass for fresh
    return folder


def python(program, *arguments, **settings):
    environment = os.environ | {"PYTHONPATH": TESTS} | settings
    done = subprocess.run(
        [sys.executable, *program, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def mapping(function, folder=".", **options):
    return prepare({"map": {"function": function, **options}}, folder)


def result(operation):
    return run_step(operation, [0]).records[0]


@pytest.mark.parametrize("name", PROJECTS)
def test_a_change_is_seen_and_each_operation_runs_the_code_it_was_made_from(tmp_path, name):
    modules = set(sys.modules)
    before = mapping("mine:f", write(tmp_path, PROJECTS[name], 1))
    py_compile.compile(tmp_path / "mine.py")
    after = mapping("mine:f", write(tmp_path, PROJECTS[name], 2))
    assert before.fingerprint != after.fingerprint
    assert (result(before), result(after)) == (1, 2)
    assert mapping("mine:f", tmp_path).fingerprint == after.fingerprint
    assert not {"mine", "helpers", "pkg"} & (set(sys.modules) - modules)


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """A folder on `sys.path`, as a script's or an editable install's is."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__") or vars(module).get("__spec__") if module else ""):
            del sys.modules[name]


SURVEY = """
import importlib, pathlib, pickle, sys, cloudpickle
from support.steps import prepare
operations = {}
for folder in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    operations[folder.name] = prepare({"map": {"function": "mine:f"}}, folder)
    if not (folder / "tokenize.py").exists():
        sys.path.insert(0, str(folder))
        operations[f"{folder.name}, imported"] = prepare({"map": {"function": importlib.import_module("mine").f}})
        del sys.path[0]
        for name in [name for name in sys.modules if name.split(".")[0] in {each.stem for each in folder.iterdir()}]:
            del sys.modules[name]
pathlib.Path(sys.argv[2]).write_bytes(cloudpickle.dumps(operations))
print(*(f"{name}: {each.fingerprint}" for name, each in operations.items()), sep="\\n")
"""
WORKER = """
import pathlib, pickle, sys
from support.steps import run_step
for name, operation in pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()).items():
    print(name, run_step(operation, [0]).records, sep=": ")
"""


@pytest.mark.slow
def test_fingerprints_hold_in_any_process_and_folder_and_code_reaches_a_worker_with_no_files(tmp_path):
    prints = []
    for seed in ("1", "2"):
        for name, files in PROJECTS.items():
            write(tmp_path / seed / name, files, 7)
        prints.append(python(["-c", SURVEY], tmp_path / seed, tmp_path / "sent", PYTHONHASHSEED=seed).splitlines())
        shutil.rmtree(tmp_path / seed)
    assert prints[0] == prints[1]
    results = python(["-c", WORKER], tmp_path / "sent").splitlines()
    assert results == [f"{line.rpartition(': ')[0]}: [7]" for line in prints[0]]
    assert len(results) == 2 * len(PROJECTS) - 1


def test_two_recipes_may_each_have_a_module_of_one_name(tmp_path):
    one, two = (mapping("mine:f", write(tmp_path / str(n), PROJECTS["import inside"], n)) for n in (1, 2))
    assert [result(one), result(two), result(one)] == [1, 2, 1]


def test_a_named_function_is_read_afresh_even_if_this_process_has_imported_its_modules(importable, tmp_path_factory):
    write(importable, {"helpers": "N = VALUE"}, 1)
    old = importlib.import_module("helpers")
    folder = write(tmp_path_factory.mktemp("recipe"), {"mine": "import helpers\ndef f(_): return helpers.N"})
    write(importable, {"helpers": "N = VALUE"}, 2)
    assert result(mapping("mine:f", folder)) == 2
    assert sys.modules["helpers"] is old


def test_a_callable_runs_as_it_is_in_memory_whatever_its_file_says_now(importable):
    write(importable, {"mine": "N = 10\ndef f(_): return N + VALUE"}, 1)
    mine = importlib.import_module("mine")
    write(importable, {"mine": "N = 10\ndef f(_): return N + VALUE"}, 2)
    stale, fresh = mapping(mine.f), mapping("mine:f", importable)
    mine.N = 20
    changed = mapping(mine.f)
    assert [result(stale), result(fresh), result(changed)] == [11, 12, 21]
    assert stale.fingerprint != changed.fingerprint


def test_a_plain_folder_beside_the_recipe_hides_no_library(tmp_path):
    write(tmp_path, {"numpy/notes": "", "mine": "import numpy\ndef f(_): return int(numpy.int8(3))"})
    assert result(mapping("mine:f", tmp_path)) == 3


def test_a_module_that_only_workers_can_import_travels_as_source(tmp_path, monkeypatch):
    files = PROJECTS["import inside"] | {"helpers": "import os\nN = int(os.environ['DEVICE']) * VALUE"}
    one, two = (mapping("mine:f", write(tmp_path, files, n)) for n in (1, 2))
    monkeypatch.setenv("DEVICE", "5")
    assert one.fingerprint != two.fingerprint
    assert (result(one), result(two)) == (5, 10)


def test_comments_and_layout_are_no_change(tmp_path):
    plain = mapping("mine:f", write(tmp_path, {"mine": "def f(x): return {'a': x}"}))
    noted = mapping("mine:f", write(tmp_path, {"mine": '# why\r\n\r\ndef f(x):\r\n  return {"a":x}  # so\r\n'}))
    assert plain.fingerprint == noted.fingerprint


def cell(text, notebook):
    exec(compile(text, "<cell>", "exec"), notebook)
    return mapping(notebook["f"])


def test_a_notebook_function_counts_by_what_it_uses():
    notebook = {"__name__": "__main__"}
    first = cell("def g(): return N\ndef f(_): return g()\nN = 1", notebook)
    assert cell("\n\ndef f(_): return g()\nunused = 2", notebook).fingerprint == first.fingerprint
    changes = [cell(text, notebook) for text in ("N = 2", "def g(): return -N", "def f(_): return 3 * g()")]
    assert [result(each) for each in [first, *changes]] == [1, 2, -2, -6]
    assert len({each.fingerprint for each in [first, *changes]}) == 4


@pytest.mark.parametrize(
    "mine",
    [
        "N, WHERE = VALUE, 'n >= @N'\ndef f(_): return int(pandas.DataFrame({'n': range(9)}).query(WHERE).n.min())",
        "N = VALUE\ndef f(_): return int(pandas.eval('N + 0'))",
    ],
)
def test_a_global_that_only_a_text_names_counts(tmp_path, mine):
    one, two = (mapping("mine:f", write(tmp_path, {"mine": f"import pandas\n{mine}"}, n)) for n in (1, 2))
    assert one.fingerprint != two.fingerprint and (result(one), result(two)) == (1, 2)


def test_a_namesake_of_a_word_in_a_text_does_not_count_by_its_value(tmp_path):
    mine = "import os\nstart = os.urandom(8)\ndef f(db): return db.execute('select start, signature from t')"
    assert len({mapping("mine:f", write(tmp_path, {"mine": mine})).fingerprint for _ in range(2)}) == 1


@pytest.mark.slow
def test_a_metaclass_may_forbid_changes(tmp_path):
    mine = """
        class Frozen(type):
            def __setattr__(cls, name, value):
                assert not (name.isupper() and name in vars(cls))
                super().__setattr__(name, value)
        class Limits(metaclass=Frozen):
            N = 3
        def f(_): return Limits.N
    """
    (tmp_path / "sent").write_bytes(cloudpickle.dumps({"n": mapping("mine:f", write(tmp_path, {"mine": mine}))}))
    assert python(["-c", WORKER], tmp_path / "sent") == "n: [3]\n"


def test_what_a_worker_makes_by_running_a_module_is_of_the_classes_that_the_function_knows(tmp_path):
    mine = """
        import enum, jinja2
        class Kind(enum.Enum):
            HTML = 1
        class Page:
            def __init__(self): self.template, self.kind = jinja2.Template("x"), Kind.HTML
        PAGE = Page()
        def f(_): return isinstance(PAGE, Page) and PAGE.kind is Kind.HTML
    """
    assert result(mapping("mine:f", write(tmp_path, {"mine": mine}))) is True


@pytest.mark.parametrize("name", ["subclasses in their order", "a registry of subclasses", "a metaclass's registry"])
def test_a_notebooks_classes_are_registered_once_however_often_they_arrive(name):
    notebook = {"__name__": "__main__"}
    first = cell(textwrap.dedent(PROJECTS[name]["mine"]).replace("VALUE", "3"), notebook)
    assert [result(each) for each in (first, mapping(notebook["f"]), first)] == [3, 3, 3]


RULES_AND_STORES = """
import abc, enum, inspect, sqlite3
DB = sqlite3.connect(":memory:")
class Store(abc.ABC):
    n, connection = 1, None
class Database(Store):
    connection = sqlite3.connect(":memory:")
    def get(self): return DB.execute("select 1")
    def size(self): return super().n + Database.n
class Rule: pass
class Add(Rule):
    n = 2
class AddMore(Add):
    n = 4
class Remote:
    n = 1
    def __init_subclass__(cls, *, scheme): cls.scheme = scheme
class Bucket(Remote, scheme="s3"): pass
class Kind(enum.Enum):
    A = 3
    def __init__(self, _): self.connection = sqlite3.connect(":memory:")
def typed(store: Database): pass
"""


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("sum(rule.n for rule in Rule.__subclasses__())", 2),
        ("sum(below.n for rule in Rule.__subclasses__() for below in rule.__subclasses__())", 4),
        ("sum(rule.n for rule in type.__subclasses__(Add))", 4),
        ("isinstance(Add(), Store) + len((Add if _ == 0 else Rule).__subclasses__())", 1),
        ("Store.__subclasses__()[0]().size()", 2),
        ("Kind.A.value", 3),
        ("Remote.n + len(Rule.__subclasses__())", 2),
        ("Remote.n + sum(len(rule.__subclasses__()) for rule in [Rule, Add])", 3),
        ("len(inspect.signature(typed).parameters['store'].annotation.__name__)", 8),
    ],
)
def test_subclasses_and_annotations_travel_without_the_members_that_cannot(expression, expected):
    exec(RULES_AND_STORES + f"def f(_): return Store.n * ({expression})", cell := {})
    assert result(mapping(cell["f"])) == expected


@pytest.mark.parametrize(
    ("expression", "member"),
    [
        ("Store.__subclasses__()[0].connection", "Database.connection"),
        ("Store.__subclasses__()[0]().get()", "Database.get"),
        ("Remote.__subclasses__()", "Remote.__subclasses__"),
        ("Kind.A.connection", "Kind.connection"),
    ],
)
def test_using_a_member_that_could_not_travel_stops_the_build(tmp_path, expression, member):
    function = f"def f(_):\n try: return {{'got': str({expression})}}\n except Exception: return {{'got': ''}}"
    exec(RULES_AND_STORES + function, cell := {})
    write_jsonl(tmp_path / "raw/a.jsonl", [{"n": 1}])
    with pytest.raises(sw.BuildError, match=rf"{member} cannot be sent to the workers.*`setup`"):
        quick_build(tmp_path, steps=[{"map": {"function": cell["f"]}}], on_bad_record="skip")


def test_subclasses_that_a_metaclass_is_asked_for_must_travel():
    with pytest.raises(RecipeError, match="cannot be sent to the workers"):
        cell(RULES_AND_STORES + "def f(_): return type.__subclasses__(Remote)", {})


def test_neither_another_classs_subclasses_nor_what_an_enum_has_cached_count():
    text = """
        import enum, functools
        class Rule: pass
        class Store: pass
        class Kind(enum.Enum):
            A = 1
            @functools.cached_property
            def double(self): return 2 * self.value
        def f(_): return Store and len(Rule.__subclasses__()) + Kind.A.double
    """
    first = cell(textwrap.dedent(text), notebook := {})
    assert cell("class Disk(Store): pass\nf(0)", notebook).fingerprint == first.fingerprint
    assert cell("class Add(Rule): pass", notebook).fingerprint != first.fingerprint


def test_a_notebooks_enum_keeps_the_attributes_of_its_members():
    text = """
        import enum
        class Kind(enum.Enum):
            A = SAME = "a", 1
            def __init__(self, name, weight): self.weight, self.__doc__ = weight * SCALE, name
        def f(_): return Kind['SAME'].weight * Kind.A.__doc__
    """
    made = [cell(textwrap.dedent(text), {"__name__": "__main__", "SCALE": scale}) for scale in (1, 2)]
    assert [result(each) for each in made] == ["a", "aa"]


def test_a_classs_docstring_counts():
    prints = [cell(f"class P: '{text}'\ndef f(_): return P.__doc__", {"__name__": "__main__"}) for text in "ab"]
    assert [result(each) for each in prints] == ["a", "b"]
    assert prints[0].fingerprint != prints[1].fingerprint


def test_running_a_step_leaves_the_users_own_objects_alone():
    notebook = {"__name__": "__main__"}
    first = cell("seen = []\nclass F:\n def __call__(self, x): return seen.append(x) or len(seen)\nf = F()", notebook)
    method = notebook["F"].__call__
    assert result(first) == 1
    assert (notebook["seen"], notebook["F"].__call__) == ([], method)
    assert mapping(notebook["f"]).fingerprint == first.fingerprint


def test_a_scripts_global_that_cannot_travel_is_named():
    with pytest.raises(RecipeError, match=r"map function f uses the global 'DB', which cannot be sent.*`setup`"):
        cell("import sqlite3\nDB = sqlite3.connect('')\ndef f(_): return DB", {"__name__": "__main__"})


def take(record, value=None):
    return record


def constant(n):
    return lambda: n


@pytest.mark.slow
def test_values_that_differ_in_any_way_have_different_fingerprints():
    circle = [1]
    circle.append(circle)
    values = [
        *(None, 0, 0.0, -0.0, False, "0", b"0", 2**70, [0], (0,), {0}, frozenset({0}), {0: 0}, [[], 0], [[0]], circle),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, [0] * 100, [0] * 99 + [0.0], range(2), range(3), np.int64(0)),
        *(np.zeros(()), np.zeros(2), np.zeros((2, 1)), np.zeros(2, "int64"), np.zeros(0), np.array([None, "a"])),
        *(np.eye(2)[::-1], np.eye(2), np.ma.masked_array([0], [0]), np.ma.masked_array([0], [1])),
        *([constant(1), constant(2)], [constant(2), constant(1)], functools.partial(int, 1), functools.partial(int, 2)),
        *(
            np.random.default_rng(1),
            np.random.default_rng(2),
            "a".join,
            "b".join,
            str.upper,
            str.lower,
            np.add,
            np.subtract,
        ),
    ]
    assert len({mapping(take, kwargs={"value": value}).fingerprint for value in values}) == len(values)


def test_a_tokenizer_counts_by_its_content(tmp_path):
    from tokenizers import Tokenizer

    (tmp_path / "other.json").write_text(TOKENIZER.read_text().replace("<|endoftext|>", "<|stop|>"))
    paths = (TOKENIZER, TOKENIZER, tmp_path / "other.json")
    prints = [mapping(take, kwargs={"value": Tokenizer.from_file(str(path))}).fingerprint for path in paths]
    assert prints[0] == prints[1] != prints[2]


@pytest.mark.slow
def test_tensors_and_models_count_by_their_content():
    import torch

    def model(weight):
        made = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(made.weight, weight)
        return made

    values = [model(1), model(1), model(2), torch.ones(1), torch.ones(9)[:1], torch.ones(1, dtype=torch.bfloat16)]
    prints = [mapping(take, kwargs={"value": value}).fingerprint for value in values]
    assert [prints.index(each) for each in prints] == [0, 0, 2, 3, 3, 5]


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["lists/deep/a.txt", "lists", "lists/**/*.txt"])
def test_depends_on_follows_content_and_names(tmp_path, pattern):
    def fingerprint():
        return mapping(take, tmp_path, depends_on=pattern).fingerprint

    file = tmp_path / "lists" / "deep" / "a.txt"
    file.parent.mkdir(parents=True)
    file.write_text("one")
    first = fingerprint()
    file.write_text("two")
    assert fingerprint() != first
    file.write_text("one")
    assert fingerprint() == first
    file.with_name("b.txt").touch()
    assert (fingerprint() == first) == pattern.endswith("a.txt")


def test_a_cache_key_stands_in_for_the_code_but_not_for_the_arguments():
    first = mapping(take, cache_key="v1").fingerprint
    assert mapping(lambda record: 2, cache_key="v1").fingerprint == first
    assert mapping(take, cache_key="v2").fingerprint != first
    assert mapping(take, cache_key="v1", kwargs={"value": 1}).fingerprint != first


def test_setup_counts_like_the_function():
    assert mapping(take, setup=constant(1)).fingerprint != mapping(take, setup=constant(2)).fingerprint


def test_a_path_into_the_project_moves_with_it_but_still_renews_the_cache(tmp_path):
    one, two = (mapping(take, tmp_path / name, kwargs={"value": tmp_path / name / "a.txt"}) for name in "12")
    assert one.fingerprint == two.fingerprint
    assert one.environment != two.environment


@pytest.mark.parametrize("folder", ["site-packages", "target"])
def test_a_library_counts_by_its_version_and_by_its_files_if_it_came_from_a_folder(tmp_path, monkeypatch, folder):
    site = write(tmp_path / folder, {"shiny": "N = 1"})
    monkeypatch.syspath_prepend(site)
    write(tmp_path, {"mine": "def f(_):\n import shiny"})
    info, operations = site / "shiny_things-1.0.dist-info", []
    info.mkdir()
    (info / "RECORD").write_text("shiny.py,sha256=a,5\n")
    for change in (
        lambda: (info / "direct_url.json").touch(),
        lambda: (info / "RECORD").write_text("shiny.py,sha256=b,5\n"),
        lambda: info.rename(site / "shiny_things-1.1.dist-info"),
    ):
        change()
        operations.append(mapping("mine:f", tmp_path))
    assert len({each.fingerprint for each in operations}) == 1
    assert len({each.environment["shiny"] for each in operations}) == 3
    assert "shiny" not in sys.modules


@pytest.mark.slow
def test_a_worker_imports_only_what_a_scripts_function_needs(tmp_path):
    import torch

    notebook = {"__name__": "__main__", "torch": torch, "np": np}
    operation = cell("def f(n) -> torch.Tensor: return int(np.int8(7))", notebook)
    (tmp_path / "sent").write_bytes(cloudpickle.dumps({"f": operation}))
    assert python(["-c", WORKER + "print('torch' in sys.modules)"], tmp_path / "sent") == "f: [7]\nFalse\n"


@pytest.mark.slow
def test_what_a_named_module_does_to_a_library_is_done_in_workers_too(tmp_path):
    write(tmp_path, {"mine": "import colorsys\ncolorsys.MINE = 7\ndef f(_): return colorsys.MINE"})
    (tmp_path / "sent").write_bytes(cloudpickle.dumps({"f": mapping("mine:f", tmp_path)}))
    del sys.modules["colorsys"].MINE
    assert python(["-c", WORKER], tmp_path / "sent") == "f: [7]\n"


UNRELATED = {
    "a function": "def other(): return VALUE",
    "a function's own import": "def other():\n import pandas\n return VALUE",
    "a constant": "import re\nOTHER = re.compile('a' * VALUE)",
    "a cached function": "import functools\n@functools.lru_cache(maxsize=VALUE)\ndef other(): return VALUE",
    "a plain class": "import dataclasses\n@dataclasses.dataclass\nclass Other:\n n: int = VALUE",
    "what only a script runs": "def other(): return VALUE\nif __name__ == '__main__':\n print(other(), VALUE)",
    "a function named like a field": "def n(): return VALUE",
}


@pytest.mark.parametrize("other", UNRELATED.values(), ids=UNRELATED)
def test_what_else_its_files_define_is_no_change(tmp_path, other):
    mine = "from helpers import g\ndef f(record): return {'n': g(), 'has': hasattr(record, 'n')}\n"
    operations = []
    for extra, value in (("", 0), (other, 1), (other, 2)):
        write(tmp_path, {"mine": mine + extra, "helpers": "def g(): return 1\n" + extra}, value)
        operations.append(mapping("mine:f", tmp_path))
    assert len({(each.fingerprint, *each.environment.items()) for each in operations}) == 1


EFFECTS = {
    "a library's setting": {"mine": "import colorsys\ncolorsys.MINE = VALUE"},
    "a call, through a constant": {"mine": "import random\nSEED = VALUE\nrandom.seed(SEED)"},
    "an assigned call": {"mine": "import random\ndef start(): random.seed(VALUE)\n_ = start()"},
    "a decorator": {"mine": "def now(g): return g()\n@now\ndef other(): return VALUE"},
    "a subclass": {"mine": "class Other(dict):\n n = VALUE"},
    "an imported module's top level": {"mine": "import helpers", "helpers": "import random\nrandom.seed(VALUE)"},
    "a helper that the top level calls": {
        "mine": "from helpers import g as h\nh()",
        "helpers": "def g(): return VALUE",
    },
    "a name that is computed": {"mine": "def g(): return VALUE\nglobals()['G'.lower()]()"},
}


@pytest.mark.parametrize("files", EFFECTS.values(), ids=EFFECTS)
def test_what_running_its_modules_may_do_counts(tmp_path, files, monkeypatch):
    monkeypatch.setattr("colorsys.MINE", 0, raising=False)
    files = files | {"mine": files["mine"] + "\ndef f(record): return record"}
    assert len({mapping("mine:f", write(tmp_path, files, value)).fingerprint for value in (1, 2)}) == 2


def test_a_library_that_is_imported_for_its_effects_counts(tmp_path):
    assert "PIL" in mapping("mine:f", write(tmp_path, {"mine": "import PIL\ndef f(record): return record"})).environment
