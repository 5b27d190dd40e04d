"""The chat templates that trl ships, and what transformers and trl make of conversations and rows.

The functions that import those libraries are for `on_old_line`.
"""

import datetime
import re
import sys
from functools import partial
from types import SimpleNamespace

from support.tokenizing import ROOT, added_token, saved, small_file

FOLDER = ROOT / ".tools" / "transformers" / "trl" / "chat_templates"
_CONTROL = re.compile(
    r"<[|｜][\w▁:/.-]+[|｜]?>|<\w+\|>|<\|\"\|>|</?s>|<(?:start|end)_of_\w+>|\[/?[A-Z][A-Z_]{3,}\]|</?assistant>|</?think>"
)
DATE = datetime.date(2025, 1, 31)
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}


def shipped_templates():
    return {file.stem: file.read_text() for file in sorted(FOLDER.glob("*.jinja"))}


def without_marks(template):
    return re.sub(r"(\{%-?\s*(?:end)?)generation", r"\1if true", template).replace("endif true", "endif")


def tokenizer_for_all(folder):
    """A small tokenizer with the tokens that these templates spell. As in real ones, <think> is no control token."""
    file = small_file()
    names = {name for template in shipped_templates().values() for name in _CONTROL.findall(template)}
    names |= {f"<|{role}|>" for role in ("system", "user", "assistant")} | set(VARIABLES.values())
    names -= {token["content"] for token in file["added_tokens"]}
    file["added_tokens"] += [added_token(name, special="think>" not in name) for name in sorted(names)]
    return saved(file, folder)


def transformers_masks(path, cases):
    """For each named (template, records), the ids and the assistant's mask of each record, or None."""
    sys.modules["torch"] = None  # takes seconds to import, and is not needed
    from transformers import PreTrainedTokenizerFast, logging
    from transformers.utils import chat_template_utils

    logging.set_verbosity_error()
    chat_template_utils.datetime = SimpleNamespace(now=lambda: DATE)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=path, **VARIABLES)
    render = partial(tokenizer.apply_chat_template, return_assistant_tokens_mask=True)

    def answer(template, record):
        try:
            found = render(record["messages"], record.get("tools"), chat_template=template)
        except Exception:
            return None
        return found["input_ids"], found["assistant_masks"]

    return {name: [answer(template, record) for record in records] for name, (template, records) in cases.items()}


def collated(jobs):
    """For each (collator, rows), the batch as lists."""
    from transformers import default_data_collator
    from trl.trainer.dpo_trainer import DataCollatorForPreference
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    collators = {
        "default": default_data_collator,
        "sft": DataCollatorForLanguageModeling(pad_token_id=0),
        "padding-free": DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True),
        "dpo": DataCollatorForPreference(pad_token_id=0),
    }
    batches = [collators[name](rows) for name, rows in jobs]
    return [{key: getattr(value, "tolist", int)() for key, value in batch.items()} for batch in batches]


def prepared(folder, trainers):
    """For each (trainer, records), what that trainer of trl makes of them with the folder's tokenizer."""
    from datasets import Dataset
    from transformers import PreTrainedTokenizerFast
    from trl import DPOTrainer, SFTTrainer

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    # A trainer needs a model, and its preparation of data needs only these.
    trainer = SimpleNamespace(_tokenizer=tokenizer, chat_template=None, completion_only_loss=True)
    settings = dict.fromkeys(["dataset_num_proc", "max_length", "assistant_only_loss", "shuffle_dataset"])
    settings = SimpleNamespace(dataset_text_field="text", **settings)
    prepare = {
        "sft": lambda data: SFTTrainer._prepare_dataset(trainer, data, tokenizer, settings, False, None, "train"),
        "dpo": lambda data: DPOTrainer._prepare_dataset(trainer, data, tokenizer, settings, "train"),
    }
    return [prepare[name](Dataset.from_list(records)).to_list() for name, records in trainers]


def chat_ids(folders, records):
    """The ids of each record under each folder's tokenizer and its own templates."""
    from transformers import PreTrainedTokenizerFast

    return [
        [tokenizer.apply_chat_template(each["messages"], each.get("tools"))["input_ids"] for each in records]
        for tokenizer in map(PreTrainedTokenizerFast.from_pretrained, folders)
    ]


def all_of(calls):
    """Several of these in one process, since importing trl takes long."""
    return [function(*arguments) for function, *arguments in calls]
