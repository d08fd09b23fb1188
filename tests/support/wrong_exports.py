"""A plugin that takes back the fix that WRONG names, so that an export writes what earlier releases did."""

import os
from unittest import mock

from core_hooks import hookimpl


def _keep_scales():
    from core_hooks.verbs.export import model_config, weights

    stock = weights.SourceWeights.__init__

    def with_scales(self, folder):
        stock(self, folder)
        self._headers = folder.stored

    mock.patch.object(weights.SourceWeights, "__init__", with_scales).start()
    mock.patch.object(model_config, "without_quantization", dict).start()


def _drop_updates(ending):
    from core_hooks.verbs.export.trained import TrainedModel

    stock = TrainedModel._update

    def update(self, name, *rest):
        found = stock(self, name, *rest)
        if name.endswith(ending):
            found.factors.a.zero_()
        return found

    mock.patch.object(TrainedModel, "_update", update).start()


def _halve_alpha():
    from core_hooks.verbs.export import adapter

    stock = adapter._adapter_config

    def with_half_alpha(job, peft, *rest):
        return stock(job, peft, *rest) | {"lora_alpha": peft.alpha / 2}

    mock.patch.object(adapter, "_adapter_config", with_half_alpha).start()


FAULTS = {
    "scales": _keep_scales,
    "tied head": lambda: _drop_updates("output_layer"),
    "experts": lambda: _drop_updates("experts.linear_fc2"),
    "router bias": lambda: mock.patch("core_hooks.verbs.export.precision._ROUTING_BIASES", ()).start(),
    "alpha": _halve_alpha,
    "nothing, but it is large": lambda: mock.patch("core_hooks.proof.sampling._BUDGETS", (0, 0)).start(),
}


@hookimpl
def megaplug_callbacks():
    FAULTS[os.environ["WRONG"]]()
    return []
