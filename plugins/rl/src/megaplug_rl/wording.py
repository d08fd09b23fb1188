"""Phrases that several of the plugin's messages share."""


def counted(number: int, noun: str) -> str:
    """Return a phrase such as "1 answer" or "2,000 prompts"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
