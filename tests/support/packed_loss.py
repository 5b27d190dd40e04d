"""A tiny transformers model's losses, for `on_old_line`."""


def losses(batches, documents):
    """Each document's summed loss alone. Then for each batch that of its documents, and the model's own totals."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Large weights make a token's loss depend strongly on its context.
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, initializer_range=0.5, **sizes))

    def run(batch, *left_out):
        given = {name: torch.as_tensor(value) for name, value in batch.items() if name not in left_out}
        return model(**given, use_cache=False, num_items_in_batch=1)

    def by_document(batch, *left_out):
        logits, targets = run(batch, *left_out).logits, torch.as_tensor(batch["shift_labels"])
        each = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return [part.sum().item() for part in each.tensor_split(batch["cu_seqlens"][1:-1].tolist())]

    alone = [run({"input_ids": [document], "labels": [document]}).loss.item() for document in documents]
    return alone, [
        {
            "documents": by_document(batch),
            "without positions": by_document(batch, "position_ids"),
            "totals": [run(batch).loss.item(), run(batch, "shift_labels").loss.item()],
        }
        for batch in batches
    ]
