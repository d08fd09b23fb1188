"""Which release's reading of raw files a run began with."""

from pathlib import Path
from typing import Any

import yaml

PACKER_VERSION = 3  # Goes up whenever the same input would be packed differently.
UNRECORDED = 1


def began_with(checkpoint: Any) -> int:
    """The version in the checkpoints that the run continues from; today's for a new run."""
    for folder in filter(None, [checkpoint.save, None if checkpoint.finetune else checkpoint.load]):
        for file in sorted(Path(folder).glob("iter_*/run_config.yaml"), reverse=True):
            try:
                # The base loader takes any tag for text, and so builds none of Bridge's objects.
                version = yaml.load(file.read_bytes(), yaml.BaseLoader)["dataset"].get("packer_version", "null")
                return UNRECORDED if version == "null" else int(version)
            except (OSError, yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError):
                continue  # The host reports a damaged checkpoint.
    return PACKER_VERSION
