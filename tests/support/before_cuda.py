"""Import Megatron for a GPU without starting CUDA, which a forked process could then not use."""

import contextlib
import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

ASK = """
import json, torch, triton
card = torch.cuda.get_device_properties(0)
fields = {name: getattr(card, name) for name in dir(card) if isinstance(getattr(card, name), int | str)}
print(json.dumps([torch.cuda.device_count(), fields, triton.runtime.driver.active.utils.get_device_properties(0)]))
"""


@contextlib.contextmanager
def answering_for_the_card():
    """Libraries ask about the card as they load. Another process finds the answers, which hold inside this block."""
    asking = subprocess.Popen([sys.executable, "-c", ASK], stdout=subprocess.PIPE)
    sys.modules["torch_geometric"] = None  # ModelOpt imports it where it is installed, and it starts CUDA
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import torch
    import torch._dynamo  # which notes the functions of torch.cuda as it loads
    from triton.runtime import driver

    count, fields, for_triton = json.loads(asking.communicate()[0])
    card = SimpleNamespace(**fields)
    answers = {"is_available": True, "device_count": count, "current_device": 0, "get_device_properties": card}
    answers |= {"get_device_capability": (card.major, card.minor), "get_device_name": card.name}
    originals = {name: getattr(torch.cuda, name) for name in answers}

    def stand_in(name):  # Triton keeps hold of these, so they must go on working
        return lambda *arguments, **options: answers[name] if answers else originals[name](*arguments, **options)

    for name in originals:
        setattr(torch.cuda, name, stand_in(name))
    with mock.patch.object(driver.active.utils, "get_device_properties", return_value=for_triton):
        yield
    answers.clear()
    vars(torch.cuda).update(originals)
    assert not torch.cuda.is_initialized(), "an import started CUDA"
