"""The text of a Stan program as tokens, with its brackets matched."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)
      | \#include\s+(?P<included>"[^"\n]*"|<[^>\n]*>|\S+)
      | "[^"\n]*" | \w+ | \S""",
    re.DOTALL | re.VERBOSE,
)
_HEADERS = ("if", "for", "while")


class Statement(NamedTuple):
    """`variate ~ family(arguments) T[...];` by the positions of its tokens."""

    start: int
    tilde: int
    closing: int  # the bracket after the arguments
    end: int  # the semicolon

    @property
    def is_truncated(self) -> bool:
        return self.end > self.closing + 1


class Tokens:
    """Those of a program that Stan has accepted, without its comments."""

    def __init__(self, code: str) -> None:
        self.code = code
        self._matches = [match for match in _TOKEN.finditer(code) if not match["comment"]]
        self.words = [match[0] for match in self._matches]
        self.partners: dict[int, int] = {}
        opened = []
        for position, word in enumerate(self.words):
            if word in ("(", "[", "{"):
                opened.append(position)
            elif word in (")", "]", "}"):
                self.partners[position] = opened.pop()
                self.partners[self.partners[position]] = position

    def span(self, first: int, last: int) -> slice:
        """Where the tokens from `first` to `last` lie in the code."""
        return slice(self._matches[first].start(), self._matches[last].end())

    def text(self, first: int, last: int) -> str:
        """The code from token `first` to token `last`; empty if there are none."""
        return self.code[self.span(first, last)] if first <= last else ""

    def items(self, opening: int) -> list[str]:
        """The code between the commas of the brackets that open at this position."""
        ends, position = [opening], opening + 1
        while position < self.partners[opening]:
            if self.words[position] == ",":
                ends.append(position)
            position = self.partners.get(position, position) + 1
        return [self.text(a + 1, b - 1) for a, b in pairwise([*ends, position])]

    def distribution_statements(self) -> Iterator[Statement]:
        for tilde in (position for position, word in enumerate(self.words) if word == "~"):
            closing = self.partners[tilde + 2]
            yield Statement(self._start_of(tilde), tilde, closing, self.words.index(";", closing))

    def block(self, name: str) -> range:
        """The positions within the braces of a top-level block, such as "parameters"."""
        start = 0
        while "{" in self.words[start:]:
            opening = self.words.index("{", start)
            if self.words[start:opening] == name.split():
                return range(opening + 1, self.partners[opening])
            start = self.partners[opening] + 1
        return range(0)

    def _start_of(self, position: int) -> int:
        """The first token of the statement that holds `position`, which is in no brackets."""
        while (word := self.words[position - 1]) not in (";", "{", "else"):
            opening = self.partners.get(position - 1, position - 1)
            inside = self.words[opening + 1 : position - 1]
            ends_header = word == ")" and self.words[opening - 1] in _HEADERS
            # Braces also enclose an array, which is never empty and holds no statement.
            if ends_header or (word == "}" and (";" in inside or not inside)):
                break
            position = opening
        return position


def with_includes(code: str, folder: Path) -> str:
    """The program with each `#include` replaced by its file in `folder`."""

    def expanded(match: re.Match[str]) -> str:
        if not match["included"]:
            return match[0]
        text = (folder / match["included"].strip('"<>')).read_text(encoding="utf-8")
        return with_includes(text, folder) + "\n"

    return _TOKEN.sub(expanded, code)
