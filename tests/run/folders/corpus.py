"""A folder of inputs, and runs of it on a pool that is already there."""

import re
import shutil

from tests.support import read_rows, write_rows


def prompts_of(name, rows, words=3):
    return [" ".join([f"{name}-{row}"] * words) for row in range(rows)]


class Corpus:
    def __init__(self, shell, pool):
        self.shell, self.address = shell, pool.address
        self.source, self.out, self.state = (shell.folder / name for name in ("in", "out", "out.state"))
        self.source.mkdir()
        self.prompts = {}
        for name, rows in [("a", 5), ("b", 2), ("c", 4), ("d", 1)]:
            self.write(f"{name}.jsonl", prompts_of(name, rows))

    def write(self, name, prompts):
        self.prompts[name] = prompts
        write_rows(self.source / name, [{"prompt": prompt} for prompt in prompts])

    def run(self, *words, status=0, output="out/"):
        """Returns what the command said, which knows how many answers it made."""
        return Said(self.shell.call("run", "in", "-o", output, "--broker", self.address, *words, status=status).stderr)

    def run_tasks(self, tasks, *words, **options):
        return [self.run("--shard-files", f"{task}/{tasks}", *words, **options) for task in range(tasks)]

    def column(self, key, folder="out"):
        files = sorted((self.shell.folder / folder).glob("*.jsonl"))
        return {file.name: [row[key] for row in read_rows(file)] for file in files}

    def versions(self):
        """These stay the same for as long as no file is written again."""
        return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in self.out.glob("[!.]*")}

    def lose_the_state(self):
        shutil.rmtree(self.state)


class Said(str):
    __slots__ = ()

    @property
    def tokens(self):
        """The simulated engine repeats the prompt, so each row that has run adds its words."""
        found = re.search(r"([\d,]+) tokens? in", self)
        return int(found[1].replace(",", "")) if found else 0
