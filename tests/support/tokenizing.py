"""Tokenizers for tests, and the references to compare with.

transformers and tokenizers 0.x live in a folder of their own (scripts/setup/transformers.sh), so
`on_old_line` calls the functions at the end of this file in a process that sees them first.
"""

import functools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

from support.needs import need

ROOT = Path(__file__).parents[2]
SMALL = ROOT / "pipelines" / "example" / "tokenizer.json"
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"


@functools.cache
def hub_file(model, filename="tokenizer.json"):
    from huggingface_hub import hf_hub_download

    need("hub")
    return Path(hf_hub_download(model, filename))


def small_file():
    return json.loads(SMALL.read_text())


def saved(file, folder, name="tokenizer.json"):
    (folder / name).write_text(json.dumps(file))
    return str(folder / name)


def added_token(content, **flags):
    off = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": 0, "content": content} | off | flags


@functools.cache
def library_encoder(path):
    """Text to ids with the installed library alone."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    if not hasattr(tokenizer, "compile"):  # 0.x, as at the floor
        tokenizer.encode_special_tokens = True
        return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
    tokenizer = tokenizer.compile()
    return lambda text: tokenizer.encode(text, add_special_tokens=False, encode_special_tokens=True).ids


def old_line_environment():
    need("transformers")
    overlay = ROOT / ".tools" / "transformers"
    return os.environ | {"PYTHONPATH": f"{overlay}{os.pathsep}{ROOT / 'tests'}", "TOKENIZERS_PARALLELISM": "false"}


def on_old_line(function, *arguments):
    program = (
        "import os, pickle, sys, tokenizers; assert tokenizers.__version__.startswith('0.');"
        "answer = os.fdopen(os.dup(1), 'wb'); os.dup2(2, 1);"  # the libraries print too
        "function, arguments = pickle.load(sys.stdin.buffer); pickle.dump(function(*arguments), answer); answer.close()"
    )
    given = pickle.dumps((function, arguments))
    done = subprocess.run([sys.executable, "-c", program], input=given, capture_output=True, env=old_line_environment())
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def library_ids(path, texts):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.encode_special_tokens = True
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def step_ids(path, texts):
    from support.steps import run_step

    outcome = run_step({"tokenize": {"tokenizer": str(path)}}, [{"text": text} for text in texts])
    return outcome.table["input_ids"].to_pylist()


def transformers_chats(cases):
    """The ids and the assistant's mask for each (tokenizer, template, messages, variables)."""
    sys.modules["torch"] = None  # takes seconds to import, and is not needed
    from transformers import PreTrainedTokenizerFast

    # AutoTokenizer would rebuild SmolLM2's tokenizer as GPT-2's, without the file's splitting of digits.
    load = functools.cache(PreTrainedTokenizerFast.from_pretrained)
    results = [
        load(name).apply_chat_template(messages, chat_template=template, return_assistant_tokens_mask=True, **more)
        for name, template, messages, more in cases
    ]
    return [(each["input_ids"], each["assistant_masks"]) for each in results]
