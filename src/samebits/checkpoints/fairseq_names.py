"""Finds the files of a fairseq checkpoint from any name that a user may give it."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from samebits.errors import CheckpointError

logger = logging.getLogger(__name__)

_NAME = re.compile(
    r"(?P<stem>[^.].*?)(?:-rank-(?P<rank>\d{1,6})|(?P<shared>-shared))?(?:-shard(?P<shard>\d{1,6}))?\.pt"
)
_USUAL_STEMS = ("model", "checkpoint_last")


@dataclass(frozen=True)
class FileSet:
    """The files of one save. Trunk files hold all but the experts, and rank files hold the experts."""

    folder: Path
    stem: str
    fsdp: bool  # whether the names end in -shardR
    split: bool  # whether experts have files of their own
    trunks: dict[int, Path]  # by rank, ascending; only 0 without FSDP
    ranks: dict[int, Path]

    @property
    def path(self) -> Path:
        """The name that fairseq's users pass, which need not exist."""
        return self.folder / f"{self.stem}.pt"

    def trunk_path(self, rank: int) -> Path:
        return self._path("-shared" * self.split, rank)

    def rank_path(self, rank: int) -> Path:
        return self._path(f"-rank-{rank}", rank)

    def _path(self, middle: str, rank: int) -> Path:
        return self.folder / f"{self.stem}{middle}{f'-shard{rank}' * self.fsdp}.pt"


def file_sets(folder: Path) -> list[FileSet]:
    """Of sets with one stem, the unsplit and the unsharded come first."""
    groups = defaultdict[tuple[str, bool, bool], list[re.Match[str]]](list)
    for match in filter(None, (_NAME.fullmatch(path.name) for path in folder.glob("*.pt"))):
        groups[match["stem"], bool(match["shard"]), bool(match["rank"] or match["shared"])].append(match)
    sets = []
    for (stem, fsdp, split), matches in sorted(groups.items()):
        trunks = {int(match["shard"] or 0): folder / match[0] for match in matches if not match["rank"]}
        ranks = {int(match["rank"]): folder / match[0] for match in matches if match["rank"]}
        sets.append(FileSet(folder, stem, fsdp, split, dict(sorted(trunks.items())), dict(sorted(ranks.items()))))
    return sets


def listed(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths[:8]) + f" and {len(paths) - 8:,} more" * (len(paths) > 8)


def find_files(path: Path) -> FileSet:
    """`path` is a folder, one file of a checkpoint, or the name that its files have in common."""
    folder = path if path.is_dir() else path.parent
    sets = file_sets(folder)
    stems = list(dict.fromkeys(files.stem for files in sets))
    names = listed([folder / f"{stem}.pt" for stem in stems])
    if path.is_dir():
        stem = stems[0] if len(stems) == 1 else next((stem for stem in _USUAL_STEMS if stem in stems), None)
        if stem is None:
            raise CheckpointError(f"{folder} holds {len(stems)} checkpoints ({names}): add the name of one to the path")
        if len(stems) > 1:
            logger.warning("Using %s.pt, of the checkpoints in %s (%s).", stem, folder, names)
    else:
        for files in sets:
            if path in (*files.trunks.values(), *files.ranks.values()):
                return files
        if (stem := path.stem) not in stems:
            others = f"; {folder} has {names}" if stems else ""
            raise CheckpointError(f"there is no checkpoint {path}, whole or in shards{others}")
    # Users rename a few shards to get them past fairseq's loader, so there may be a second, partial set.
    candidates = [files for files in sets if files.stem == stem]
    return max(candidates, key=lambda files: (bool(files.trunks), len(files.ranks)))
