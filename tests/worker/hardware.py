"""Stand-ins for `nvidia-smi` and `amd-smi`, as programs on the PATH. They refuse what they were not taught."""

import json
import os
import shlex
from typing import NamedTuple

from promptmill.worker import machine
from promptmill.worker.supervision import gpus

H100_MIB, L4_MIB, MI300X_MIB = 81_559, 23_034, 196_592


class Card(NamedTuple):
    mib: int | str = H100_MIB  # or what nvidia-smi prints where it cannot tell
    mode: str = "Default"
    instances: int | None = None  # None is with MIG off


class Hardware:
    """A machine with many cores, a vLLM for GPUs, and only the programs that a test installs."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._patch = folder, monkeypatch
        folder.mkdir()
        for name in [name for name in os.environ if name.startswith(("CUDA_", "HIP_", "ROCR_", "VLLM_USE_", "DG_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.setenv("ROCM_PATH", str(folder.parent / "rocm"))
        monkeypatch.setattr(machine, "usable_cores", lambda: 64)
        monkeypatch.setattr(machine, "available_ram", lambda: 2**40)
        self.vllm("vllm 0.32.0")

    def vllm(self, build):
        self._patch.setattr(machine, "vllm_builds", lambda: [build])

    def nvidia(self, *cards):
        table, listing = [], []
        for index, card in enumerate(cards):
            mig = "Disabled" if card.instances is None else "Enabled"
            table.append(f"{index}, GPU-{index}f2c-77, {card.mib}, {card.mode}, {mig}")
            listing.append(f"GPU {index}: NVIDIA H100 80GB HBM3 (UUID: GPU-{index}f2c-77)")
            listing += [f"  MIG 1g.10gb     Device  {n}: (UUID: MIG-{index}-{n})" for n in range(card.instances or 0)]
        query = "--query-gpu=index,uuid,memory.total,compute_mode,mig.mode.current --format=csv,noheader,nounits"
        self.program("nvidia-smi", {query: "\n".join(table), "-L": "\n".join(listing)})

    def amd(self, *mibs, wrapped=True):
        cards = [{"gpu": n, "vram": {"type": "HBM", "size": {"value": m, "unit": "MB"}}} for n, m in enumerate(mibs)]
        printed = json.dumps({"gpu_data": cards} if wrapped else cards, indent=4)
        self.program("amd-smi", {"static --vram --json": printed})

    def program(self, name, answers):
        """It prints the answer for its arguments, and fails if there is none."""
        cases = "".join(f"{shlex.quote(words)}) echo {shlex.quote(text)};;\n" for words, text in answers.items())
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f'#!/bin/sh\ncase "$*" in\n{cases}*) echo "It has failed."; exit 9;;\nesac\n')
        file.chmod(0o755)
        gpus._run_once.cache_clear()
