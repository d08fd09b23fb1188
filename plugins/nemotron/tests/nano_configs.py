"""Configs built without the command line. Runs where Bridge is imported."""

from types import SimpleNamespace

from megaplug_nemotron import plugin

NANO = "nemotron_3_nano"


def shrunk(cases):
    """For each case's overrides of a provider's model config: that config before and after shrinking and resolving."""
    providers = {each.name: each for each in plugin.megaplug_model_providers()}

    def resolved(model=NANO, shrink=False, **fields):
        config = SimpleNamespace(model=providers[model].build(None))
        for name, value in {"moe_permute_fusion": False, "pipeline_dtype": "bfloat16", **fields}.items():
            setattr(config.model, name, value)
        if shrink:
            providers[model].shrink(config)
        config.model.finalize()
        values = vars(config.model.transformer) | vars(config.model)
        return {name: value for name, value in values.items() if isinstance(value, int | float | str | None)}

    return {name: {"real": resolved(**case), "toy": resolved(shrink=True, **case)} for name, case in cases.items()}
