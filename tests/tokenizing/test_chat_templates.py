"""Every chat template that trl ships, with transformers as the reference for ids and trl's marks for masks."""

import re
from itertools import groupby

import pytest

from support import trl
from support.chats import WEATHER, answer, call, calling, result, talk, tool, user
from support.steps import prepare, run_step
from support.tokenizing import on_old_line

pytestmark = pytest.mark.slow

# Each text says whose it is: Q the user's or the system's, R a tool's, A the assistant's, and T its reasoning.
TEXTS = re.compile(r"[QRAT]\d\d")
ONE, TWO = call({"city": "A11", "days": 2}), call({"city": "A12"}, 2)
PLAIN = {
    "turns": talk("Q01", "A01", "Q02", "A02"),
    "system": talk("Q01", "A01", system="Q00"),
    "reasoning": [user("Q01"), answer("A01", reasoning="T01"), user("Q02"), answer("A02", reasoning="T02")],
}
WITH_TOOLS = {
    "call": [user("Q01"), calling(ONE)],
    "chain": [
        *(user("Q01"), calling(ONE, reasoning="T01"), result("R01"), calling(TWO), result("R02", 2)),
        *(answer("A01"), user("Q02"), answer("A02")),
    ],
    "parallel": [user("Q01"), calling(ONE, TWO, content="A00"), result("R01"), result("R02", 2), answer("A01")],
}
RECORDS = {name: {"messages": messages} for name, messages in PLAIN.items()}
RECORDS |= {name: {"messages": messages, "tools": [tool(WEATHER)]} for name, messages in WITH_TOOLS.items()}

TAKE_PARTS = ("idefics", "llava", "smolvlm")
"""These print nothing of content that is text, so transformers gets it as parts."""

# docs/chat.md lists these too. Each is what only the reference trains on, and what only we do.
EXCEPTIONS = {
    "glm4_7|glm5(_1)?": ("</think>", "<think>"),
    "nemotron.*": ("<think></think>", ""),
    "gemma4_v10": (r"<\|channel>thought", ""),
    "phi3(_5)?|phi4_mini.*": ("</s>", ""),
    "laguna.*": ("", r"(<assistant>)?(<think>)?(T\d\d)?(</think>)?"),
    "muse_spark(_v2)?": ("", r"<\|start\|>assistant"),
    "qwen3_5_nothink": ("", r"T\d\d</think>"),
}


def in_parts(record):
    def parts(message):
        return (
            message | {"content": [{"type": "text", "text": message["content"]}]} if "content" in message else message
        )

    return record | {"messages": list(map(parts, record["messages"]))}


class Comparison:
    """The reference runs each template as it is. We run the training variants without their marks."""

    def __init__(self, folder):
        path, templates, records = trl.tokenizer_for_all(folder), trl.shipped_templates(), list(RECORDS.values())
        cases = {
            name: (template, list(map(in_parts, records)) if name.startswith(TAKE_PARTS) else records)
            for name, template in templates.items()
        }
        reference = on_old_line(trl.transformers_masks, path, cases)
        self.theirs = {(name, kind): reference[name][n] for name in templates for n, kind in enumerate(RECORDS)}
        self.ours, self.rejected = {}, {}
        for name, template in templates.items():
            template = trl.without_marks(template) if name.endswith("_training") else template
            options = {"tokenizer": path, "template": template, "variables": trl.VARIABLES, "date": trl.DATE}
            operation = prepare({"chat": options})
            outcome, kinds = run_step(operation, records, skip=True), list(RECORDS)
            self.rejected |= {(name, kinds[row]): reason for row, reason in outcome.rejected}
            for row, record in zip(outcome.rows, outcome.records, strict=True):
                self.ours[name, kinds[row]] = record["input_ids"], [label != -100 for label in record["labels"]]
        self.decode = operation.decode

    def trained(self, ids, mask):
        runs = groupby(zip(ids, mask, strict=True), key=lambda each: bool(each[1]))
        return [self.decode([token for token, _ in run]) for kept, run in runs if kept]

    def only(self, ids, mask, other):
        """What the one mask has and the other lacks, white space aside."""
        runs = self.trained(ids, [one and not two for one, two in zip(mask, other, strict=True)])
        return list(filter(None, (re.sub(r"\s", "", run) for run in runs)))


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    return Comparison(tmp_path_factory.mktemp("templates"))


def said(kind, letters):
    return {text for text in TEXTS.findall(str(RECORDS[kind])) if text[0] in letters}


def test_ids_equal_transformers_but_for_the_stop_token_that_glm_leaves_out(compared):
    assert len({name for name, _ in compared.ours}) == len(trl.shipped_templates()) > 200
    for (name, kind), (ids, _) in compared.ours.items():
        if theirs := compared.theirs[name, kind]:
            closed_by_us = name.startswith("glm") and not name.endswith("_training")
            assert ids == (compared.theirs[f"{name}_training", kind] if closed_by_us else theirs)[0], (name, kind)
            assert ids[: len(ids) - closed_by_us] == theirs[0], (name, kind)
        else:  # these want arguments as text, or a call to have a content
            assert name.startswith(("deepseek", "qwen")) and kind in WITH_TOOLS, (name, kind)


def test_a_conversation_is_rejected_only_if_the_template_refuses_it_or_loses_some_of_it(compared):
    for (name, kind), reason in compared.rejected.items():
        if theirs := compared.theirs[name, kind]:
            assert not said(kind, "QRA") <= set(TEXTS.findall(compared.decode(theirs[0]))), (name, kind, reason)
        assert re.match("the chat template (does not print the|failed)", reason), (name, kind, reason)
    assert {kind for name, kind in compared.rejected if name == "gptoss"} == {"parallel"}


def test_all_that_the_assistant_says_is_trained_on_through_a_stop_token_and_nothing_else_is(compared):
    for (name, kind), (ids, mask) in compared.ours.items():
        printed, trained = set(TEXTS.findall(compared.decode(ids))), compared.trained(ids, mask)
        assert said(kind, "QRA") <= printed, (name, kind)
        assert set(TEXTS.findall("".join(trained))) == printed & said(kind, "AT"), (name, kind)
        # DiffusionGemma goes on with the next turn after the words that follow a result.
        assert all(re.search(r"(>|^A00)\s*$", run) for run in trained), (name, kind, trained)


def test_masks_equal_those_of_the_training_variants_but_for_the_listed_exceptions(compared):
    needed, checked = set(), set()
    for (name, kind), (ids, mask) in compared.ours.items():
        theirs = compared.theirs.get((f"{name}_training", kind), compared.theirs[name, kind])
        if not theirs or theirs[0] != ids or not any(theirs[1]):
            continue
        checked.add(name)
        family = next((each for each in EXCEPTIONS if re.fullmatch(each, name.removesuffix("_training"))), None)
        differences = compared.only(ids, theirs[1], mask), compared.only(ids, mask, theirs[1])
        for allowed, runs in zip(EXCEPTIONS.get(family, ("", "")), differences, strict=True):
            assert all(re.fullmatch(allowed, run) for run in runs), (name, kind, runs)
            needed.update([family] if runs else [])
    assert needed == EXCEPTIONS.keys()
    # These have no training variant, or one that prints another text.
    unchecked = [*(f"gemma4_v{n}" for n in (2, 6, 7, 8, 9)), "olmo3_instruct", "olmo3_instruct_v2", "olmo3_instruct_v3"]
    assert sorted(trl.shipped_templates().keys() - checked) == unchecked
