"""Usage: chat_datasets.py CHATS TOKENIZER_FOLDER OUT. The ids alone: it makes no labels, which our side does."""

import sys

import datasets
import transformers

chats, folder, out = sys.argv[1:]
# `AutoTokenizer` would leave out the stage of this tokenizer that splits digits, and give other ids.
tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def prepare(batch):
    return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}


if __name__ == "__main__":
    dataset = datasets.load_dataset("json", data_files=chats, split="train", cache_dir=f"{out}.work")
    dataset.map(prepare, batched=True, num_proc=2, remove_columns=["messages"]).save_to_disk(out)
