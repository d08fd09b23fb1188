"""The cards that the kernels are held to, and how to pose as one."""

from megaplug_fast.kernels.triton import cards

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""By compute capability, from the table of technical specifications in CUDA's programming guide."""


def pose_as(capability, patch=setattr):
    card = cards.Card(f"sm_{capability}", divmod(capability, 10), SHARED_KIB[capability] * 1024)
    patch(cards, "card_of", lambda device: card)
