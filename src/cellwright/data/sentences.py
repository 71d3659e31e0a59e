"""Running text as sentences of tokens."""

import functools
import re
import unicodedata
from collections.abc import Container, Iterator

# Kana and Han, which are written without spaces.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_CHUNK = re.compile(r"\S+")
_CLITIC = re.compile(r"(.+?)(n['\u2019]t|['\u2019](?:s|m|d|re|ve|ll))", re.IGNORECASE)
_TITLES = "Mr|Mrs|Ms|Dr|Prof|St|vs"
_STOPS, _WIDE_STOPS = ".!?\u0964\u061f", "\u3002\uff01\uff1f"
_QUOTES = set("\"'")
_OPENERS, _CLOSERS = _QUOTES | set("([\u201c\u2018\u00ab"), set(")]\u201d\u2019\u00bb\u300d\u300f\uff09")
_LONGEST_MEAN_WORD = 4  # with its space, where Chinese or Japanese has been cut into words already


def tokenize(line: str, known: Container[str] = ()) -> list[str]:
    return [token for sentence in split_sentences(line, known) for token in sentence]


def split_sentences(line: str, known: Container[str] = ()) -> Iterator[list[str]]:
    """A `known` word between spaces stays whole, so that text is cut much as the training data was."""
    sentence: list[str] = []
    stop = ""  # the punctuation that may have ended it
    for token, spaced in _tokens(line, known):
        is_stop = not token.strip(_STOPS + _WIDE_STOPS)
        closes = token in _CLOSERS or (token in _QUOTES and not spaced)
        opens = spaced and (token in _OPENERS or (token[0].isalpha() and not token[0].islower()))
        if stop and not (is_stop or closes) and (opens or stop in _WIDE_STOPS):
            yield sentence
            sentence = []
        if not closes:
            stop = token[0] if is_stop else ""
        sentence.append(token)
    if sentence:
        yield sentence


def rules() -> dict[str, str | int]:
    """What another program needs to cut a line as `_tokens` does."""
    return {
        "pattern": f"(?x){_token_pattern().pattern}",
        "clitic": f"(?i){_CLITIC.pattern}",
        "unspaced": _UNSPACED_RUN.pattern,
        "longest_mean_word": _LONGEST_MEAN_WORD,
    }


def _tokens(line: str, known: Container[str]) -> Iterator[tuple[str, bool]]:
    """Each with whether a space comes before it."""
    spaces = line.strip().count(" ")
    segmented = spaces > 0 and len(line) <= _LONGEST_MEAN_WORD * (spaces + 1)
    for match in _CHUNK.finditer(line):
        chunk = match[0]
        ends_line = chunk[-1] == "." and match.end() == len(line)  # then the full stop is the sentence's
        if (chunk in known and not ends_line) or (segmented and _UNSPACED_RUN.fullmatch(chunk)):
            yield chunk, True
            continue
        for piece in _token_pattern().finditer(chunk):
            clitic = None if piece[0] in known else _CLITIC.fullmatch(piece[0])
            yield clitic[1] if clitic else piece[0], piece.start() == 0
            if clitic:
                yield clitic[2], False


@functools.cache
def _token_pattern() -> re.Pattern[str]:
    # Python's \w leaves out the marks, such as the vowels of Indian scripts.
    marks = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
    letter, pictured = rf"(?:[^\W{_UNSPACED}]|[{marks}\u200c])", rf"[{marks}\U0001f3fb-\U0001f3ff]"
    return re.compile(
        rf"""(?:https?://|www\.)[!-~]*[A-Za-z0-9/]
        | [A-Za-z0-9][A-Za-z0-9._+-]{{0,63}}@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+
        | (?:[A-Za-z]\.){{2,}} | (?:{_TITLES}|[A-HJ-Z])\.$
        | [@\#]?{letter}+(?:(?:[-'\u2019&]|(?<=\d)[.,:/](?=\d)){letter}+)*
        | [.!?]+ | -+ | .(?:{pictured}|\u200d.)*""",
        re.VERBOSE,
    )
