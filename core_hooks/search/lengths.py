"""Find the lengths of the samples in a job's rows, or the reason to assume that samples fill the row."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from core_hooks.api.errors import MegaplugError, one_line
from core_hooks.api.records import DatasetSource
from core_hooks.api.secrets import hide_secrets
from core_hooks.api.types import Config
from core_hooks.config.build import lacks_data
from core_hooks.estimate.speed.estimate import Assumptions, packs_samples
from core_hooks.estimate.speed.samples import SampleLengths
from core_hooks.upstream.tree import read


@dataclass(frozen=True)
class Measured:
    """The lengths of the data's samples, before they are fitted to a row."""

    counts: Mapping[int, float]
    are_documents: bool = False
    """A document that is longer than a row goes on in the next. Other samples follow `dataset.overlong`."""

    def share_longer_than(self, row_length: int) -> float:
        overlong = sum(count for length, count in self.counts.items() if length > row_length)
        return overlong / sum(self.counts.values()) if overlong else 0


@dataclass(frozen=True)
class RowContents:
    """What the speed estimate takes a job's rows to hold."""

    lengths: SampleLengths | None
    """This is None if samples are assumed to fill the row."""

    note: str
    """This tells the user so, on one line."""

    error: str | None = None
    """If data is named but its lengths could not be read, this gives the cause and the remedy."""

    whole_samples: Measured | None = None
    """These samples must each fit in one row. This is None if their lengths are unknown, or if they are split."""

    @property
    def assumptions(self) -> Assumptions:
        return Assumptions(sample_lengths=self.lengths)

    def describe(self) -> dict[str, Any]:
        lengths = self.lengths
        return {
            "from_data": lengths is not None,
            "mean": lengths and lengths.mean,
            "token_weighted_mean": lengths and lengths.token_weighted_mean,
            "note": self.note,
            "error": self.error,
        }


def preview_rows(config: Config, source: DatasetSource | None) -> RowContents:
    """Take a quick look at the data, if there is some and its lengths bear on the speed."""
    if not packs_samples(config):
        return _full_rows(config, "attention spans a whole row of this dataset")
    if lacks_data(config, source):
        return _full_rows(config, "no data is named", " Shorter samples are faster.")
    if not (source and source.preview_lengths):
        return _full_rows(config, "this kind of data gives no preview of its lengths", " Shorter samples are faster.")
    try:
        return rows_of_samples(config, Measured(source.preview_lengths(config)))
    except MegaplugError as error:
        cause = " ".join(str(error).split())
    except OSError as error:
        cause = f"{one_line(error)}. Check the file and its permissions."
    return _full_rows(config, "the data's lengths could not be read", error=hide_secrets([cause])[0])


def rows_of_samples(config: Config, measured: Measured) -> RowContents:
    """Drop, truncate or split the samples that are longer than a row, as the run would."""
    counts = measured.counts
    row_length = config.model.seq_length
    policy = "split" if measured.are_documents else read(config.dataset, "overlong") or "drop"
    fitted: dict[int, float] = defaultdict(float)
    for length, count in counts.items():
        if length <= row_length:
            fitted[length] += count
        elif policy == "truncate":
            fitted[row_length] += count
        elif policy == "split":
            fitted[row_length] += length // row_length * count
            fitted[length % row_length] += count
    fitted = {length: count for length, count in fitted.items() if length and count}
    overlong = measured.share_longer_than(row_length)
    if not fitted or (overlong and policy == "error"):
        cause = "The data has no sample to learn from. `megaplug data inspect` shows how it is read."
        if overlong:
            cause = f"Its samples have up to {max(counts):,} tokens, which no row holds. Raise the sequence length."
        return _full_rows(config, "the run could not train on this data", error=cause)

    lengths = SampleLengths(fitted)
    note = (
        f"The speeds are for the data's samples: about {lengths.mean:,.0f} tokens on average, "
        f"and {lengths.token_weighted_mean:,.0f} weighted by tokens."
    )
    if policy == "split":
        return RowContents(lengths, note)
    if overlong:
        fate = "truncated" if policy == "truncate" else "dropped"
        note += f" About {100 * overlong:.3g}% are longer than a row, and count as {fate}."
    return RowContents(lengths, note, whole_samples=measured)


def _full_rows(config: Config, reason: str, advice: str = "", *, error: str | None = None) -> RowContents:
    row_length = config.model.seq_length
    note = f"The speeds assume that each sample fills a row of {row_length:,} tokens, since {reason}.{advice}"
    return RowContents(None, note, error)
