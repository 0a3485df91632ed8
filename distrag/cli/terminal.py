"""Make users' text safe to print."""


def printable(text: str) -> str:
    """Return `text`, escaped if it has control characters that a terminal would act on."""
    return text if text.isprintable() else repr(text)
