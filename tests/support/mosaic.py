"""MDS's own reader and writer, run in the environment that scripts/setup/mosaic.sh makes."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

PYTHON = Path(__file__).parents[2] / ".tools/mosaic/bin/python"


def read(*folders):
    """Each dataset's samples through `StreamingDataset`, which also checks the shards' hashes."""
    return _call("_read", [str(folder) for folder in folders])


def write(*datasets):
    """Each is the keyword arguments of an `MDSWriter`, with `samples`."""
    _call("_write", datasets)


def _call(function, argument):
    from support.needs import need  # not at the top: this file also runs where there is no pytest

    need("mosaic", "torch")
    with tempfile.NamedTemporaryFile() as result:
        command = [PYTHON, "-P", __file__, function, result.name]
        done = subprocess.run(command, input=pickle.dumps(argument), capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode()
        return pickle.load(result)


def _streaming():
    """The package, less the ready-made datasets and the loader that need torchvision and transformers."""
    from unittest.mock import MagicMock

    for unused in ("text", "vision", "multimodal", "base.dataloader"):
        sys.modules[f"streaming.{unused}"] = MagicMock()
    import streaming

    return streaming


def _read(folders):
    found = []
    with tempfile.TemporaryDirectory() as cache:
        for number, folder in enumerate(folders):
            dataset = _streaming().StreamingDataset(
                remote=folder, local=f"{cache}/{number}", batch_size=1, validate_hash="sha256"
            )
            found.append([dataset[row] for row in range(dataset.num_samples)])
    return found


def _write(datasets):
    for options in datasets:
        samples = options.pop("samples")
        with _streaming().MDSWriter(**options) as writer:
            for sample in samples:
                writer.write(sample)


if __name__ == "__main__":
    answer = globals()[sys.argv[1]](pickle.load(sys.stdin.buffer))
    Path(sys.argv[2]).write_bytes(pickle.dumps(answer))
