"""Showing text that came from a user or a model."""


def printable(text: str) -> str:
    """Escape everything that a terminal would act on, except line breaks and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def on_one_line(text: str) -> str:
    """Escape line breaks and tabs too, for a name in a table or a legend."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
