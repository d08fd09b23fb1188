"""A small run that faults can be brought on."""

import json
import shutil
import time
from pathlib import Path

import psutil
import pytest

SUPPORT = Path(__file__).parents[1] / "support"
MEASURED = ("seconds", "peak_memory_gib")


class Small:
    """`megaplug run small` in one folder. Each rank of one batch row has one "step" moment a step."""

    words = ("small", "--plugin", SUPPORT / "faults.py")
    started = ("--plugin", SUPPORT / "as_gpu_platform.py", "platform=as_gpu")
    """Has the launcher start the ranks as it does on GPUs."""

    def __init__(self, megaplug, folder):
        self._megaplug, self.out, self.pids = megaplug, folder / "run", folder / "pids"
        self.checkpoints = self.out / "checkpoints"
        self.pids.mkdir()

    def environment(self, **fault):
        return {"FAULT_PIDS": str(self.pids), "FAULT": json.dumps(fault or None)}

    def __call__(self, *words, env=None, **fault):
        return self._megaplug(
            "run", *self.words, *map(str, words), "--out", self.out, env=self.environment(**fault) | (env or {})
        )

    def finish(self, *words, env=None):
        result = self(*words, env=env)
        assert result.status == 0, result.stderr + (self.out / "bridge.log").read_text()[-3000:]
        return result

    @property
    def manifest(self):
        return json.loads((self.out / "manifest.json").read_text())

    @property
    def lines(self):
        """The metrics from step 1, less the times and the memory."""
        rows = map(json.loads, (self.out / "metrics.jsonl").read_text().splitlines())
        return [{name: value for name, value in row.items() if name not in MEASURED} for row in rows if row["step"]]

    @property
    def first_line(self):
        return json.loads((self.out / "metrics.jsonl").read_text().splitlines()[0])

    @property
    def steps(self):
        return sorted(int(path.name[5:]) for path in self.checkpoints.glob("iter_*"))

    def contents(self):
        """Every file but the log."""
        return {file: file.read_bytes() for file in self.out.rglob("*") if file.is_file() and file.suffix != ".log"}

    def as_first_released(self):
        """Take away what has been added to format 1 since."""
        for file in self.checkpoints.glob("*/checksums.json"):
            file.unlink()
        manifest = self.manifest
        del manifest["saved"]
        (self.out / "manifest.json").write_text(json.dumps(manifest))

    def survivors(self):
        """The ranks that are still alive after a few seconds, which are then killed."""
        deadline = time.monotonic() + 5
        while True:
            alive = []
            for file in self.pids.iterdir():
                try:
                    if (process := psutil.Process(int(file.name))).status() != psutil.STATUS_ZOMBIE:
                        alive.append(process)
                except psutil.NoSuchProcess:
                    pass
            if not alive or time.monotonic() > deadline:
                for process in alive:
                    process.kill()
                return alive
            time.sleep(0.05)


@pytest.fixture
def small(megaplug, tmp_path):
    return Small(megaplug, tmp_path)


@pytest.fixture
def small_on_gpus(gpu_megaplug, tmp_path):
    return Small(gpu_megaplug, tmp_path)


@pytest.fixture
def finished(small, unbroken):
    """A copy of the unbroken run, in another place."""
    shutil.copytree(unbroken.out, small.out)
    manifest = small.out / "manifest.json"
    manifest.write_text(manifest.read_text().replace(str(unbroken.out), str(small.out)))
    return small


@pytest.fixture(scope="session")
def unbroken(megaplug, tmp_path_factory):
    run = Small(megaplug, tmp_path_factory.mktemp("unbroken"))
    run.finish("--tensorboard")
    return run


@pytest.fixture(scope="session")
def unbroken_pair(megaplug, tmp_path_factory):
    run = Small(megaplug, tmp_path_factory.mktemp("pair"))
    run.finish("--nproc", 2)
    return run
