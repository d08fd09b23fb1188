"""Train the toys of tests/support/toy_families.py, and ask transformers for their losses."""

import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

from megaplug_qwen35.sizes import SAMPLE

SUPPORT = Path(__file__).parents[1] / "support"


@dataclass
class Trained:
    path: Path
    stderr: str

    @property
    def validations(self):
        return [row["validation"]["loss"] for row in self._rows() if row.get("validation")]

    @property
    def losses(self):
        return [row["loss"] for row in self._rows() if row["step"]]

    def _rows(self):
        return map(json.loads, (self.path / "metrics.jsonl").read_text().splitlines())


class Bench:
    """Toys and runs in one folder. Every run validates on the same six conversations, from step 0 on."""

    def __init__(self, megaplug, folder):
        self.megaplug, self._folder, self._numbers, self._toys = megaplug, folder, count(), {}
        held, self.packs = folder / "held.jsonl", folder / "held"
        held.write_text("".join((SAMPLE / "words.jsonl").read_text().splitlines(keepends=True)[:6]))
        words = ["--tokenizer", SAMPLE / "tokenizer", "--seq-length", "256", "--out", self.packs]
        assert megaplug("data", "pack", held, *words).status == 0

    def new_path(self):
        return self._folder / str(next(self._numbers))

    def toy(self, name, **changes):
        if (key := json.dumps([name, changes])) not in self._toys:
            written = self.megaplug.call(
                SUPPORT / "toy_families.py", "write", name=name, folder=self.new_path(), **changes
            )
            self._toys[key] = Path(written)
        return self._toys[key]

    def words(self, *overrides):
        """Three steps that move the loss, but for those settings that `overrides` has."""
        own = [f"dataset.packed_val_data_path={self.packs}", "train.train_iters=3", "train.global_batch_size=2"]
        own += ["optimizer.lr=1e-2"]
        given = {str(word).partition("=")[0] for word in overrides}
        return [*(word for word in own if word.partition("=")[0] not in given), *map(str, overrides)]

    def train(self, toy, *overrides):
        """`megaplug train`, which exports into `model`."""
        out, words = self.new_path(), self.words(*overrides)
        return self._succeeded(
            self.megaplug("train", toy, SAMPLE / "sums.jsonl", "--seq-length", "256", *words, "--out", out), out
        )

    def run_words(self, toy, *overrides):
        data = [f"dataset.raw_train_data_path={SAMPLE / 'sums.jsonl'}", "model.seq_length=256"]
        return [f"hf_model={toy}", *data, "validation.start_eval_at_iter=0", *self.words(*overrides)]

    def try_run(self, recipe, toy, *overrides, out, without=()):
        """`megaplug run`. `without` names functions to turn off, as tests/support/without_mends.py takes them."""
        words = [*self.run_words(toy, *overrides), "--plugin", SUPPORT / "without_mends.py", "--out", out]
        return self.megaplug("run", recipe, *words, env={"WITHOUT_MENDS": " ".join(without)})

    def run(self, recipe, toy, *overrides, out=None, without=()):
        out = out or self.new_path()
        return self._succeeded(self.try_run(recipe, toy, *overrides, out=out, without=without), out)

    def export(self, run, *flags):
        out = self.new_path()
        result = self.megaplug("export", run.path, *flags, "--out", out)
        assert result.status == 0, result.stderr
        return out

    def judge(self, *folders):
        return self.megaplug.call(SUPPORT / "family_judge.py", "losses", packs=self.packs, folders=folders)

    def shapes(self, folder):
        return self.megaplug.call(SUPPORT / "family_judge.py", "shapes", folder=folder)

    def _succeeded(self, result, out):
        log = out / "bridge.log"
        assert result.status == 0, result.stderr + (log.read_text()[-3000:] if log.exists() else "")
        return Trained(out, result.stderr)


@pytest.fixture(scope="session")
def bench(megaplug, tmp_path_factory):
    return Bench(megaplug, tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def gpu_bench(gpu_megaplug, tmp_path_factory):
    return Bench(gpu_megaplug, tmp_path_factory.mktemp("models_on_gpu"))
