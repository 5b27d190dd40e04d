"""Finished work, stored under keys that follow its content.

Files are checked when they are read, and a damaged one is made again. So only chunks and the results of GPU
steps are synced to disk. The layout is private: `VERSION` is part of every key.
"""

from dataclasses import replace
from typing import Self

from shardwright.core import digests
from shardwright.core.errors import BuildError
from shardwright.core.frozen import frozen
from shardwright.core.storage import Location
from shardwright.core.storage.memory import Memory

VERSION = 8
"""Raise this whenever the same key would come to mean other content."""


class DamagedCache(BuildError):
    """A cached file is missing or fails its checksum. The stages catch this and make it again."""


@frozen
class Cache:
    root: Location
    owner: str = ""
    """Tells apart the outputs that share one `run.work`."""

    def remembering(self, memory: Memory) -> Self:
        return replace(self, root=self.root.remembering(memory))

    @property
    def newest(self) -> Location:
        """Points to the output's newest snapshot."""
        return self.root / f"newest{self.owner}"

    @property
    def pins(self) -> Location:
        """Points from each unfinished Dagster run or backfill to its snapshot."""
        return self.root / "pins"

    @property
    def scans(self) -> Location:
        """The hashes that this output's builds made, until a snapshot holds them."""
        return self.root / f"scans{self.owner}"

    @property
    def downloads(self) -> Location:
        """This output's copies of remote inputs, until its pieces are built. Only a cache on a disk holds them."""
        return self.root / f"downloads{self.owner}"

    @property
    def split_keys(self) -> Location:
        """Some hashes of the field that this output's last build was split `by`."""
        return self.root / f"split_keys{self.owner}"

    @property
    def snapshots(self) -> Location:
        return self.root / "snapshots"

    @property
    def summaries(self) -> Location:
        """What finished builds of very many files listed and gave, under their snapshots' names."""
        return self.root / "summaries"

    @property
    def pieces(self) -> Location:
        """`<key>.ledger` for each piece, beside the files of blocks that it names."""
        return self.root / "pieces"

    @property
    def lenders(self) -> Location:
        """The path of each input file that blocks borrow from, under its digest. See `borrowing.py`."""
        return self.root / "lenders"

    @property
    def checkpoints(self) -> Location:
        return self.root / "checkpoints"

    @property
    def shares(self) -> Location:
        """The results of steps that workers share: a folder for each checkpoint's key, until its piece is built."""
        return self.root / "shares"

    @property
    def field_hashes(self) -> Location:
        """For each part, a hash of every record's value in the field that `exclude` names."""
        return self.root / "field_hashes"

    @property
    def imports(self) -> Location:
        """The files that steps imported while they ran. These small records are never removed."""
        return self.root / "imports"

    @property
    def plans(self) -> Location:
        """A file for each snapshot, and for a large plan's rows a folder `<id>.blocks`."""
        return self.root / "plans"

    @property
    def scattered(self) -> Location:
        """What only an unfinished build needs: the passes of a large plan, sample or shuffle, and files read ahead."""
        return self.root / "scattered"

    def scattered_for(self, snapshot_id: str, purpose: str = "records") -> str:
        """A folder of this output's in `scattered`, relative to the root."""
        return f"{self.scattered.name}/{snapshot_id}{digests.of_json(self.owner, purpose)}"

    @property
    def chunks(self) -> Location:
        """Finished chunk files, by SHA-256. On a local disk the published files are hard links to these."""
        return self.root / "chunks"

    @property
    def receipts(self) -> Location:
        return self.root / "receipts"

    @property
    def stamps(self) -> Location:
        """See `untouched.py`."""
        return self.root / "stamps"

    @property
    def examples(self) -> Location:
        """For each finished snapshot, some of the records that each step dropped. They may quote those records."""
        return self.root / "examples"

    @property
    def results(self) -> Location:
        """Which manifest each finished snapshot gave."""
        return self.root / "results"
