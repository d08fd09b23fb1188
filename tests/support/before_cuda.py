"""Import Megatron for a GPU without starting CUDA, which a forked process could then not use."""

import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace

ASK = """
import json, torch
card = torch.cuda.get_device_properties(0)
fields = {name: getattr(card, name) for name in dir(card) if isinstance(getattr(card, name), int | str)}
print(json.dumps([torch.cuda.device_count(), fields]))
"""


@contextlib.contextmanager
def answering_for_the_card():
    """Libraries ask about the card as they load. Another process finds the answers, which hold until the end of this."""
    asking = subprocess.Popen([sys.executable, "-c", ASK], stdout=subprocess.PIPE)
    import torch
    import torch._dynamo  # which notes the functions of torch.cuda as it loads

    count, fields = json.loads(asking.communicate()[0])
    card = SimpleNamespace(**fields)
    answers = {"is_available": True, "device_count": count, "current_device": 0, "get_device_properties": card}
    answers |= {"get_device_capability": (card.major, card.minor), "get_device_name": card.name}
    originals = {name: getattr(torch.cuda, name) for name in answers}

    def stand_in(name):  # Triton keeps hold of these, so they must go on working
        return lambda *arguments, **options: answers[name] if answers else originals[name](*arguments, **options)

    for name in originals:
        setattr(torch.cuda, name, stand_in(name))
    yield
    answers.clear()
    vars(torch.cuda).update(originals)
    assert not torch.cuda.is_initialized(), "an import started CUDA"
