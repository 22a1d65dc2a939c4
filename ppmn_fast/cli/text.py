"""Users' text on a terminal."""


def printable(text: str) -> str:
    """A file name may hold line breaks, escape codes or bytes that are not text."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
