"""Formats: each file owns one format's writer and its reader."""

from shardwright.core.registry import Registry
from shardwright.formats.base import Format

__all__ = ["FORMATS", "Format"]

FORMATS: Registry[Format] = Registry(
    "format",
    {
        "parquet": "shardwright.formats.parquet:ParquetFormat",
        "jsonl": "shardwright.formats.jsonl:JsonLinesFormat",
        "hf": "shardwright.formats.hf:HuggingFace",
        "litdata": "shardwright.formats.litdata:LitData",
        "webdataset": "shardwright.formats.webdataset:WebDataset",
        "mds": "shardwright.formats.mds:Mds",
        "npy": "shardwright.formats.npy:Npy",
        "llmc": "shardwright.formats.llmc:Llmc",
        "megatron": "shardwright.formats.megatron:Megatron",
    },
)
