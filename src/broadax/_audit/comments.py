"""The comment `# broadax: ignore`, which holds for the whole statement that it is in."""

import contextlib
import difflib
import functools
import linecache
import re
import tokenize
from collections.abc import Iterator

from .rules import RULES

_RULES = tuple(RULES)
_DIRECTIVE = re.compile(r"#\s*broadax\s*(?::\s*|\s(?=ignore\b))(\w[^#]*)", re.IGNORECASE)
_LISTED = re.compile(r"ignore(?:\s*\[|[({]|\s*=\s*[\[({]?)([^])}]*)")
"""What follows can only be rules."""
_LOOSE = re.compile(r"ignore[\s:(-]+([\w-]+(?:\s*,\s*[\w-]+)*)")
"""What follows is rules if it looks like them, and otherwise a remark."""


@functools.lru_cache(maxsize=64)
def _comments_by_line(lines: tuple[str, ...]) -> dict[int, list[str]]:
    """The comments of each line's statement. That of an `if` or a `def` ends at its colon."""
    found: dict[int, list[str]] = {}
    statement: list[tokenize.TokenInfo] = []
    # The file may have been edited since it was imported.
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(functools.partial(next, iter(lines), "")):
            if token.type == tokenize.NEWLINE and statement:
                comments = [each.string for each in statement if each.type == tokenize.COMMENT]
                found |= dict.fromkeys(range(statement[0].start[0], token.start[0] + 1), comments)
                statement = []
            elif statement or (token.type != tokenize.COMMENT and token.string.strip()):
                statement.append(token)
    return found


def _directives(filename: str, lineno: int) -> list[str]:
    """What follows `broadax:` in the comments of the line's statement."""
    lines = tuple(linecache.getlines(filename))
    if not any("broadax" in line.lower() and "#" in line for line in lines):
        return []
    comments = _comments_by_line(lines).get(lineno, ())
    return [text.strip().lower() for comment in comments for text in _DIRECTIVE.findall(comment)]


def _names_in(directive: str) -> list[str]:
    """The rules that it names, be they known or not."""
    found = _LISTED.match(directive) or _LOOSE.match(directive)
    names = re.findall(r"[\w-]+", found[1].replace("_", "-")) if found else []
    if found and (found.re is _LISTED or difflib.get_close_matches(names[0], _RULES, cutoff=0.8)):
        return names
    return list(_RULES) if re.match(r"ignore(?![\w-])", directive) else []


def is_ignored(rule: str, filename: str, lineno: int) -> bool:
    return any(rule in _names_in(directive) for directive in _directives(filename, lineno))


def hints(filename: str, lineno: int) -> Iterator[str]:
    """Why a comment there, which may be meant to silence a finding, does not."""
    for directive in _directives(filename, lineno):
        names = _names_in(directive)
        if unknown := [name for name in names if name not in _RULES]:
            rules = ", ".join(_RULES)
            yield f"Its comment names the unknown rule {unknown[0]!r}; the rules are {rules}."
        elif not names:
            yield f"Its comment `broadax: {directive}` is neither `ignore` nor `ignore[rule]`."
