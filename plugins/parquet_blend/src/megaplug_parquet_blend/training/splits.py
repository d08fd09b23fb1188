"""Decide where each split comes from, and open it, packing raw files into the cache."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from core_hooks import MegaplugError
from megaplug_parquet_blend.cache import Cache
from megaplug_parquet_blend.chat.tokenizer import Tokenizer
from megaplug_parquet_blend.packing.pack import pack
from megaplug_parquet_blend.packing.report import PackReport
from megaplug_parquet_blend.plugin import TRAIN_FIELDS
from megaplug_parquet_blend.raw.files import is_data, raw_files
from megaplug_parquet_blend.raw.tables import HUB
from megaplug_parquet_blend.store.source import Source, open_source
from megaplug_parquet_blend.training.settings import Named, Settings

_PACKER_VERSION = 1  # Goes up whenever the same input would be packed differently.


@dataclass(frozen=True)
class Splits:
    train: Named
    validation: Named | None
    """None also when validation is held out of the training sources."""
    test: Named | None

    @property
    def any_raw(self) -> bool:
        return any(named and named.raw for named in (self.train, self.validation, self.test))


def choose_splits(data: Settings, evaluates: bool) -> Splits:
    root = Path(data.dataset_root).expanduser() if data.dataset_root is not None else None
    if root and not root.is_dir():
        raise MegaplugError(f"dataset.dataset_root is {root}, which is not a folder. Check the path.")

    def in_root(split: str) -> Named | None:
        files = sorted(str(file) for file in root.glob(f"{split}.*") if is_data(file)) if root else []
        if len(files) > 1:
            raise MegaplugError(f"Competing sources of {split} data: {' and '.join(files)}. Keep one.")
        return Named(files, [1], raw=True) if files else None

    named = data.train_data()
    if not (train := named or in_root("training")):
        names = ", ".join(f"dataset.{name}" for name in TRAIN_FIELDS)
        raise MegaplugError(f"No training data is set. Set one of {names}.")
    name, value = data.validation_field() or ("", None)
    validation = Named([str(value)], [1], raw=False) if name.endswith("path") else None
    if not name and data.do_validation is not False:
        validation = in_root("validation")
        if not validation and (data.do_validation or (evaluates and data.do_validation is None)):
            raise MegaplugError(
                "Validation is on, but no data is set for it. Set dataset.validation_proportion, "
                "dataset.packed_val_data_path or a dataset.dataset_root with validation.jsonl; or turn it off with "
                + ("dataset.do_validation=false." if data.do_validation else "validation.eval_iters=0.")
            )
    test = in_root("test") if data.do_test is not False else None
    if data.do_test and not test:
        raise MegaplugError(
            "Testing is on, but no data is set for it. Set a dataset.dataset_root with test.jsonl, "
            "or dataset.do_test=false."
        )
    if root and named and not test and not (validation and validation.raw):
        raise MegaplugError(
            f"Competing sources: dataset.dataset_root ({root}) supplies no validation or test split here, "
            "and the training data is set elsewhere. Unset one of them."
        )
    return Splits(train, validation, test)


@dataclass
class Opener:
    data: Settings
    cache: Cache
    tokenizer: Tokenizer | None
    template: str | None
    """The chat template's text, if it is not the tokenizer's own."""
    notes: list[str] = field(default_factory=list)

    def open(self, named: Named) -> list[Source]:
        return [open_source(self._packed(spec) if named.raw else spec, self.cache, spec) for spec in named.specs]

    def _packed(self, spec: str) -> Path:
        data, tokenizer = self.data, self.tokenizer
        if tokenizer is None:
            raise MegaplugError(f"Packing {spec} needs a Hugging Face tokenizer. Set tokenizer.tokenizer_model.")
        if spec.startswith(HUB):
            raise MegaplugError(f"{spec} could change under a run. Pack it first with `megaplug data pack`.")
        files = raw_files(spec)
        options: dict[str, Any] = {
            "seq_length": data.seq_length,
            "pad_multiple": data.pad_multiple if data.row_format == "packed" else 1,
            "chat_template_kwargs": data.chat_template_kwargs,
            "columns": data.columns,
            "overlong": data.overlong,
            "encoding": data.encoding,
        }
        key = [_PACKER_VERSION, self.cache.content(files), tokenizer.folder.name, self.template]

        def build(folder: Path) -> dict[str, Any]:
            workers = data.spec("num_tokenizer_workers") or 0
            with TemporaryDirectory() as scratch:
                template = Path(scratch, "template.jinja")
                template.write_text(self.template or "", "utf-8")
                report = pack(
                    files,
                    tokenizer=tokenizer.name,
                    out=folder,
                    chat_template=template if self.template else None,
                    workers=workers if workers > 0 else None,
                    cache_dir=data.cache_dir,
                    **options,
                )
            return asdict(report)

        folder, facts = self.cache.entry("packs", [*key, options], build)
        self.notes += f"{spec}: {replace(PackReport(**facts), out='the cache')}".splitlines()
        return folder
