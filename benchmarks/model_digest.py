"""How much longer a local model takes to start, because every byte of it is hashed.

    python -m benchmarks.model_digest MODEL [--gb 16] [--rounds 3] [--folder DIR] [OPTION=JSON ...]

The model is copied to a temporary folder. A smaller one is filled up with a file of weights that its index does not
name. vLLM does not load that file, so each start reads it once, which is the least that loading it would take.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open

from promptmill import Pool
from promptmill.worker.engines import file_digests
from promptmill.worker.engines.model_files import ModelFiles
from promptmill.worker.machine import usable_cores

FILLER = "filler.safetensors"


def copy_model(model: str, folder: Path, size_bytes: int) -> None:
    source = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    shutil.copytree(source, folder)
    files = sorted(folder.glob("*.safetensors"))
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        with safe_open(files[0], "numpy") as weights:
            index.write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(weights.keys(), files[0].name)}))
    missing_bytes = size_bytes - sum(file.stat().st_size for file in files)
    if missing_bytes > 0:
        block = os.urandom(2**24)
        blocks = math.ceil(missing_bytes / len(block))
        tensor = {"dtype": "U8", "shape": [blocks * len(block)], "data_offsets": [0, blocks * len(block)]}
        header = json.dumps({"filler": tensor}).encode()
        with (folder / FILLER).open("wb") as filler:
            filler.write(len(header).to_bytes(8, "little") + header)
            for _ in range(blocks):
                filler.write(block)
    os.sync()


def make_unknown(folder: Path) -> None:
    for file in folder.glob("*.safetensors"):
        file.touch()


def read_through(files: Iterable[Path]) -> None:
    buffer = bytearray(2**24)
    for path in files:
        with path.open("rb") as file:
            while file.readinto(buffer):
                pass


def put_in_page_cache(folder: Path) -> None:
    read_through(folder.glob("*.safetensors"))


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_to_hash(folder: Path) -> float:
    file_digests._remembered.cache_clear()
    started = time.perf_counter()
    ModelFiles(str(folder), {}).digests()
    return time.perf_counter() - started


def seconds_to_start(folder: Path, options: dict[str, object]) -> float:
    started = time.perf_counter()
    with Pool(str(folder), **options) as pool:
        read_through(folder.glob(FILLER))
        pool.generate("Hello", {"max_tokens": 1})
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("options", nargs="*", metavar="OPTION=JSON")
    parser.add_argument("--gb", type=float, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where the copy goes")
    given = parser.parse_intermixed_args()
    options = {name: json.loads(value) for name, _, value in (pair.partition("=") for pair in given.options)}

    with tempfile.TemporaryDirectory(dir=given.folder) as temporary:
        folder = Path(temporary, "model")
        copy_model(given.model, folder, int(given.gb * 1e9))
        size_gb = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e9
        print(f"{size_gb:.1f} GB, {usable_cores()} cores")
        put_in_page_cache(folder)
        print(f"Hashing alone: {seconds_to_hash(folder):.2f} s. Once remembered: {seconds_to_hash(folder):.3f} s")
        seconds_to_start(folder, options)  # vLLM compiles the model, and keeps that.
        for place, prepare in {"memory": put_in_page_cache, "the disk": drop_from_page_cache}.items():
            first, later = [], []
            for _ in range(given.rounds):
                make_unknown(folder)
                for times in (first, later):
                    prepare(folder)
                    times.append(seconds_to_start(folder, options))
                print(f"First start: {first[-1]:.1f} s. Later start: {later[-1]:.1f} s", flush=True)
            added_s = statistics.median(first) - statistics.median(later)
            print(f"From {place}, hashing adds {added_s:.1f} s to the first start")


if __name__ == "__main__":
    main()
