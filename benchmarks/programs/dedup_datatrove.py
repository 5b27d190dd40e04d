"""Usage: dedup_datatrove.py CORPUS OUT [TOKENIZER_JSON]. The survivors, or their tokens, go to OUT.

With a tokenizer, the four rule sets come first, and the survivors are tokenized and shuffled.
"""

import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger
from datatrove.pipeline.writers import JsonlWriter
from quality_datatrove import rule_sets


def stages(corpus, out, tokenizer=None):
    """Each stage's pipeline, and its number of tasks. Every filter and every signature is computed once."""
    work, files = f"{out}.work", len(list(Path(corpus).glob("*.jsonl")))
    filters = [*rule_sets().values(), JsonlWriter(f"{work}/clean", compression=None)] if tokenizer else []
    yield [JsonlReader(corpus), *filters, minhash.MinhashDedupSignature(f"{work}/signatures")], files
    yield [minhash.MinhashDedupBuckets(f"{work}/signatures", f"{work}/pairs")], minhash.MinhashConfig().num_buckets
    yield [minhash.MinhashDedupCluster(f"{work}/pairs", f"{work}/removed")], 1
    survivors = [JsonlReader(f"{work}/clean" if tokenizer else corpus), minhash.MinhashDedupFilter(f"{work}/removed")]
    if tokenizer:
        yield [*survivors, DocumentTokenizer(f"{work}/tokens", tokenizer, eos_token="<|endoftext|>", seed=0)], files
        yield [DocumentTokenizerMerger(f"{work}/tokens", out, "shuffled", seed=0)], 1
    else:
        yield [*survivors, JsonlWriter(out, compression=None)], files


if __name__ == "__main__":
    for number, (pipeline, tasks) in enumerate(stages(*sys.argv[1:])):
        LocalPipelineExecutor(pipeline, tasks, workers=min(tasks, 2), logging_dir=f"{sys.argv[2]}.work/{number}").run()
