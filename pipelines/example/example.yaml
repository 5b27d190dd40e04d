# Short articles to shuffled token shards. Everything that it reads lies beside this file.
name: example
seed: 42
inputs: raw/*.jsonl
steps:
  - filter: {function: "quality:is_prose", kwargs: {min_words: 20}}
  - tokenize: {tokenizer: tokenizer.json, field: text, bos: "<|endoftext|>"}
splits: {val: {chunks: 1}, train: rest}
shuffle: true
chunk: {tokens: 1024}
output:
  path: ${SHARDWRIGHT_EXAMPLE_OUTPUT:-shards/example}
  format: npy
