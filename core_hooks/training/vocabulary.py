"""Give a rank's model the run's vocabulary: grown for new tokens, and padded without a change to the loss."""

import contextlib
from collections.abc import Iterator

from core_hooks.api.types import Chunk, Config
from core_hooks.runs.migrations import Manifest, predates_masked_padding
from core_hooks.upstream import before_wrapping
from core_hooks.upstream.vocabulary import (
    growing_checkpoints,
    growing_hf_weights,
    hide_padding,
    loading_any_padding,
    padding_to_fit,
    unpadded_vocabulary_size,
)


@contextlib.contextmanager
def fitting_vocabulary(config: Config, continued: Manifest | None) -> Iterator[None]:
    """Enter this before Bridge builds the model. `continued` describes the run whose steps this one continues."""
    is_old_run = predates_masked_padding(continued)
    sized_by_tokenizer = config.tokenizer.use_tokenizer_vocab_size or config.model.vocab_size is None
    with contextlib.ExitStack() as stack:

        def when_built(chunks: list[Chunk]) -> None:
            vocab_size = unpadded_vocabulary_size(config)
            stack.enter_context(growing_hf_weights(vocab_size))
            # An old run has trained its padding as tokens that never occur, so the padding must stay visible.
            if not (is_old_run and sized_by_tokenizer):
                for chunk in chunks:
                    hide_padding(chunk, vocab_size)

        before_wrapping(config, when_built)
        stack.enter_context(padding_to_fit(config, always=config.model.should_pad_vocab and not is_old_run))
        stack.enter_context(growing_checkpoints(config))
        stack.enter_context(loading_any_padding())
        yield
