"""Turn conversations into ids and labels with a model's own chat template, and count what is trained on.

python examples/chat_fine_tuning.py
"""

import shardwright as sw

CONVERSATIONS = [
    [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": "Why does my table top split in winter?"},
        {"role": "assistant", "content": "It shrinks as it dries, and the screws do not let it move."},
        {"role": "user", "content": "What should hold it instead?"},
        {"role": "assistant", "content": "Wooden buttons that slide in a groove."},
    ],
    [
        {"role": "user", "content": "How long do onions take to brown?"},
        {"role": "assistant", "content": "Most of an hour, over a low flame."},
    ],
]


def main() -> None:
    recipe = sw.Recipe(
        name="chats",
        inputs={"path": [{"messages": messages} for messages in CONVERSATIONS]},
        steps=[{"chat": {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "train_on": "assistant"}}],
        output={"path": "shards/chats"},
    )
    for row in sw.open(sw.build(recipe).path):
        trained = sum(label != -100 for label in row["labels"])
        print(f"{len(row['input_ids'])} tokens, {trained} trained on")


if __name__ == "__main__":
    main()
