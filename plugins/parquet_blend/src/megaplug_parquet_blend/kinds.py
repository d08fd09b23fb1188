"""The kinds of record, and how another plugin adds one. Light enough to import while plugins are listed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from core_hooks import DatasetSource, MegaplugError, lazy, suggest

if TYPE_CHECKING:
    from megaplug_parquet_blend.raw.reading import Reading

CONVERSATIONS, TEXT = "conversations", "text"
RAW_FIELDS = ("raw_train_data_blend", "raw_train_data_path")
TRAIN_FIELDS = ("packed_train_data_blend", "packed_train_data_path", *RAW_FIELDS)
_ENTRY_POINTS = "megaplug.record_kinds"
_IN_SOURCES: dict[str, "RecordKind"] = {}


@dataclass(frozen=True, kw_only=True)
class RecordKind:
    """Records that each give a group of samples, which stand one after another in one row."""

    name: str
    """A plural, such as "pairs". Packed files record it."""

    members: tuple[str, ...]
    """What each sample of a group is called, in order. `--column` takes these too."""

    claims: Callable[[Mapping[str, Any]], bool]
    """Whether a record with these fields, whose names are in lower case, is of this kind."""

    samples: Callable[["Reading"], Sequence[Any] | None]
    """A sample for each member, or None if the record is marked as not to be learned."""

    overrides: tuple[str, ...] = ()
    """What else a recipe needs to train on them, as `key=value`."""

    rate_scale: float = 1.0
    """What `megaplug train` multiplies SFT's learning rate by."""

    def source(self, name: str, summary: str = "") -> DatasetSource:
        """A dataset source like `parquet_blend`, for records of this kind."""
        _IN_SOURCES[self.name] = self
        return blend_source(name, summary, self)


def blend_source(name: str, summary: str, kind: RecordKind | None = None) -> DatasetSource:
    training = "megaplug_parquet_blend.training"
    return DatasetSource(
        name=name,
        summary=summary,
        config=lazy(f"{training}.provider:default_config", kind),
        configure=lazy(f"{training}.configure:configure"),
        prepare=lazy(f"{training}.prepare:prepare"),
        sample=lazy(f"{training}.sample:use_sample"),
        recognize=lazy(f"{training}.recognize:recognize", kind),
        sample_lengths=lazy(f"{training}.lengths:sample_lengths"),
        alternatives=TRAIN_FIELDS,
    )


@cache
def _installed() -> dict[str, RecordKind]:
    kinds = {}
    for point in entry_points(group=_ENTRY_POINTS):
        try:
            kind = point.load()
            kinds[kind.name] = kind
        except Exception as error:  # A plugin's import can raise anything.
            raise MegaplugError(f"Cannot load {point.value} ({error!r}). Reinstall or remove its plugin.") from error
    return kinds


def added_kinds() -> dict[str, RecordKind]:
    return _installed() | _IN_SOURCES


def kind_named(name: str) -> str | RecordKind:
    known: dict[str, str | RecordKind] = {CONVERSATIONS: CONVERSATIONS, TEXT: TEXT, **added_kinds()}
    if name not in known:
        raise MegaplugError(f"No kind of record is called {name!r}.{suggest(name, known)} Known: {', '.join(known)}.")
    return known[name]


def name_of(kind: str | RecordKind) -> str:
    return kind if isinstance(kind, str) else kind.name
