"""The comment `# broadax: ignore`, which holds for the whole statement that it is in."""

import contextlib
import functools
import linecache
import re
import tokenize

_IGNORE = re.compile(r"#\s*broadax:\s*ignore(?:\s*\[([^]]*)\]|(?![\w\[-]))")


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


def is_ignored(rule: str, filename: str, lineno: int) -> bool:
    lines = tuple(linecache.getlines(filename))
    if not any("broadax:" in line for line in lines):
        return False
    matches = filter(None, map(_IGNORE.search, _comments_by_line(lines).get(lineno, ())))
    return any(match[1] is None or rule in re.findall(r"[\w-]+", match[1]) for match in matches)
