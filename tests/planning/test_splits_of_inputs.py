import pytest

import shardwright as sw
from support.building import jsonl_chunks, quick_build


def inputs(**keys):
    sizes = {"a": 40, "held": 3, "b": 10}
    return [
        {"name": name, "path": [{"x": f"{name}{n}"} for n in range(size)]} | keys.get(name, {})
        for name, size in sizes.items()
    ]


def built(folder, **keys):
    result = quick_build(folder, **{"inputs": inputs(), "output": {"format": "jsonl"}} | keys)
    return {name: [row["x"] for chunk in chunks for row in chunk] for name, chunks in jsonl_chunks(result.path).items()}


HELD = ["held0", "held1", "held2"]
TEST = {"test": {"inputs": "held"}}


def test_a_split_takes_whole_inputs_and_the_others_share_what_is_left(tmp_path):
    others = {"val": {"fraction": 0.2}, "dev": {"rows": 2}, "train": "rest"}
    without = built(tmp_path, inputs=inputs()[::2], splits=others)
    assert built(tmp_path, splits=TEST | others) == without | {"test": HELD}
    shuffled = built(tmp_path, splits=TEST | {"train": {"inputs": ["a", "b"]}}, shuffle=True)
    assert (sorted(shuffled["test"]), len(set(shuffled["train"]))) == (HELD, 50)


def test_a_mix_leaves_it_alone(tmp_path):
    weighted, mix = inputs(a={"weight": 1}, b={"weight": 1}), {"splits": "train", "total": 10}
    found = built(tmp_path, inputs=weighted, splits=TEST | {"train": "rest"}, mix=mix)
    assert (found["test"], sorted(each[0] for each in found["train"])) == (HELD, ["a"] * 5 + ["b"] * 5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"splits": TEST}, "some records would belong to none"),
        ({"splits": {"test": {"inputs": "hold"}, "train": "rest"}}, "did you mean 'held'"),
        ({"splits": TEST | {"val": {"inputs": "held"}, "train": "rest"}}, "named twice"),
        ({"splits": {"test": {"inputs": "held", "rows": 1}, "train": "rest"}}, "only one of"),
        ({"splits": TEST | {"train": "rest"}, "mix": {}}, "list others in `mix.splits`"),
    ],
)
def test_a_wrong_recipe_is_explained(keys, message):
    with pytest.raises(sw.RecipeError, match=message):
        sw.Recipe(inputs=inputs(), output={"path": "out"}, **keys)
