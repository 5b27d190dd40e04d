"""The benchmarks' inputs, each made once from the corpus or from a seed."""

import gzip
import json
import os
import pickle
import shutil
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import varying

GPT2 = {"tokenizer": "openai-community/gpt2", "revision": "607a30d783dfa663caf39e06633721c8d4cfcd7e"}
SMOLLM2 = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac"}


def tokenizer_file(which):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(which["tokenizer"], "tokenizer.json", revision=which["revision"]))


@dataclass(frozen=True)
class Inputs:
    corpus: Path
    work: Path

    def once(self, name, make):
        path = self.work / "inputs" / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            make(unfinished := path.with_name(f"unfinished-{os.getpid()}-{name}"))
            unfinished.rename(path)
        return path

    def texts(self):
        for path in sorted(self.corpus.glob("*.jsonl")):
            with open(path, "rb") as stream:
                yield from (json.loads(line)["text"] for line in stream)

    def repeated(self, times):
        """Real copies, so that the file cache does not hold them all as one."""

        def make(folder):
            folder.mkdir()
            for copy in range(times):
                for path in self.corpus.glob("*.jsonl"):
                    shutil.copyfile(path, folder / f"{copy:03d}-{path.name}")

        return self.once(f"corpus-{times}", make)

    def varied(self, times, first=0):
        """`times` copies that share little text. Those from `first` on are more input for `varied(first)`."""

        def make(folder):
            folder.mkdir()
            varying.write_copies(self.corpus, folder, range(first, first + times))

        return self.once(f"varied-{first}-{times}", make)

    def numbered(self, times):
        """The corpus repeated, in two folders, with each copy's texts made distinct except in the last."""

        def make(folder):
            for copy in range(times):
                mark = copy % max(times - 1, 1)
                path = folder / "ab"[copy % 2] / f"{copy:03d}.jsonl"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("".join(json.dumps({"text": f"{mark} {text}"}) + "\n" for text in self.texts()))
            (folder / "b").mkdir(exist_ok=True)

        return self.once(f"numbered-{times}", make)

    def tiktoken_encoding(self):
        def make(path):
            printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
            others = [byte for byte in range(256) if byte not in printable]
            byte_of = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
            vocabulary = json.loads(tokenizer_file(GPT2).read_text())["model"]["vocab"]
            ranks = {bytes(map(byte_of.get, token)): rank for token, rank in vocabulary.items() if rank < 50256}
            from tiktoken_ext.openai_public import r50k_pat_str

            special = {"<|endoftext|>": 50256}
            path.write_bytes(
                pickle.dumps(
                    {"name": "gpt2", "pat_str": r50k_pat_str, "mergeable_ranks": ranks, "special_tokens": special}
                )
            )

        return self.once("gpt2.pickle", make)

    def saved_dataset(self, times):
        import datasets

        def make(folder):
            datasets.concatenate_datasets(
                [datasets.Dataset.from_dict({"text": list(self.texts())})] * times
            ).save_to_disk(folder)

        return self.once(f"saved-{times}", make)

    def log_mels(self):
        """500 made-up spectrograms shaped like Whisper's: 80 x 3000, noisy for 5 to 30 seconds, then padded."""
        import datasets

        def make(folder):
            features = datasets.Features(
                input_features=datasets.Array2D((80, 3000), "float32"), labels=datasets.List(datasets.Value("int64"))
            )
            for part in range(5):
                chance = np.random.default_rng(part)
                mels = chance.normal(0, 0.4, (100, 80, 3000)).astype(np.float32).clip(-0.6)
                for mel in mels:
                    mel[:, chance.integers(500, 3001) :] = -0.6
                mels[3, 0, 0] = np.nan
                labels = [chance.integers(0, 50_000, chance.integers(5, 80)) for _ in mels]
                columns = {"input_features": mels, "labels": labels}
                datasets.Dataset.from_dict(columns, features).save_to_disk(folder / f"part-{part}")

        return self.once("log-mels", make)

    def questions(self):
        """100,000 distinct passages of 30 words with the next word to predict, and each one's five shots."""

        def make(folder):
            from shardwright.core import ids
            from shardwright.steps.tokenizing.shots import Pool, keys_of

            passages = {}
            for words in map(str.split, self.texts()):
                passages |= {
                    " ".join(words[n : n + 30]): words[n + 30] for n in range(0, min(len(words) - 30, 200), 31)
                }
            chosen = list(passages.items())[:100_000]
            folder.mkdir()
            lines = (json.dumps({"context": context, "continuation": word}) + "\n" for context, word in chosen)
            (folder / "questions.jsonl").write_text("".join(lines))
            rows, keys = np.arange(len(chosen)), keys_of(context.encode() for context, _ in chosen)
            record_ids = ids.child(ids.of_file(0, "questions.jsonl"), rows)
            np.save(folder / "shots.npy", Pool(keys, rows).draw(keys, record_ids, 5, 0).shots)

        return self.once("questions", make)

    def chats(self):
        """30,000 conversations of two questions of 30 words, each with an answer of 120."""

        def make(path):
            words = (word for text in self.texts() for word in text.split() if "<" not in word)  # no control token
            turns = [("user", 30), ("assistant", 120)] * 2
            with open(path, "w") as stream:
                for _ in range(30_000):
                    messages = [{"role": role, "content": " ".join(islice(words, count))} for role, count in turns]
                    print(json.dumps({"messages": messages}), file=stream)

        return self.once("chats.jsonl", make)

    def photos(self):
        """5,000 made-up JPEG files of 500 x 375, about as large as ImageNet's, in a folder for each of ten classes."""
        from PIL import Image

        def make(folder):
            for number in range(5000):
                chance = np.random.default_rng(number)
                coarse = Image.fromarray(chance.integers(0, 240, (24, 32, 3), np.uint8)).resize((500, 375))
                grain = chance.integers(0, 16, (375, 500, 1), np.uint8)
                (path := folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(np.asarray(coarse) + grain).save(path / f"{number:04d}.jpg", quality=95)

        return self.once("photos", make)

    def compressed(self):
        """The whole corpus as one file."""

        def make(path):
            with gzip.open(path, "wb", compresslevel=1) as stream:
                stream.writelines(each.read_bytes() for each in sorted(self.corpus.glob("*.jsonl")))

        return self.once("corpus.jsonl.gz", make)

    def sentences(self, count):
        def make(path):
            found = (each for text in self.texts() for each in text.split(". ") if 30 < len(each) < 160)
            path.write_text("".join(json.dumps({"text": each}) + "\n" for each in islice(found, count)))

        return self.once(f"sentences-{count}.jsonl", make)

    def small_files(self, count):
        def make(folder):
            for number in range(count):
                path = folder / f"{number // 1000:03d}" / f"{number}.jsonl"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("".join(json.dumps({"n": number, "text": f"line {n}"}) + "\n" for n in range(3)))

        return self.once(f"small-files-{count}", make)
