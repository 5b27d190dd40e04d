"""Steps: what a recipe does to each record."""

from shardwright.core.registry import Registry
from shardwright.steps.base import Operation, Step

__all__ = ["STEPS", "Operation", "Step"]

STEPS: Registry[Step] = Registry(
    "step",
    {
        "map": "shardwright.steps.functions:Map",
        "flat_map": "shardwright.steps.functions:FlatMap",
        "filter": "shardwright.steps.functions:Filter",
        "select": "shardwright.steps.select:Select",
        "rename": "shardwright.steps.rename:Rename",
        "cast": "shardwright.steps.cast:Cast",
        "drop_nonfinite": "shardwright.steps.drop_nonfinite:DropNonfinite",
        "extract_text": "shardwright.steps.curation.extract_text:ExtractText",
        "decontaminate": "shardwright.steps.curation.decontaminate:Decontaminate",
        "language": "shardwright.steps.curation.language:Language",
        "quality": "shardwright.steps.curation.quality:Quality",
        "mask_pii": "shardwright.steps.curation.mask_pii:MaskPii",
        "tokenize": "shardwright.steps.tokenize:Tokenize",
        "chat": "shardwright.steps.chat:Chat",
        "few_shot": "shardwright.steps.few_shot:FewShot",
    },
)
