"""Counts sentences and words much as NLTK does for IFEval, but with no trained model to download."""

import re

_STOP = re.compile(r"""(?<![.?!])([.?!]+)(?=[\s"')\]}*:;(\[{@])["')\]}]*(?!["')\]}])\s*(?=(\S\w*))""")
_LAST_WORD = re.compile(r"[\w.]*\Z")
_ABBREVIATION = re.compile(
    r"mrs?|ms|dr|prof|st|jr|sr|vs?|inc|ltd|co|corp|gen|col|lt|sen|rep|ft|ave|jan|feb|aug|sept?|oct|nov|dec"
    r"|u\.[skn]|u\.s\.a|[ap]\.m|d\.c|ph\.d",
    re.IGNORECASE,
)
_OPENER = re.compile(r"The|This|These|It|In|He|She|They|We|But|However|If|When|While|There")
_WORD = re.compile(r"\w+(?:[-./]\w+)*")
_CONTRACTION = re.compile(r"(?<=\w)'(?!(?:s|t|m|d|ll|re|ve)\b)", re.IGNORECASE)


def count_sentences(text: str) -> int:
    """Counts the parts between full stops, question marks and exclamation marks. A line break ends none."""
    return 1 + sum(map(_ends_sentence, _STOP.finditer(text)))


def _ends_sentence(stop: re.Match[str]) -> bool:
    marks, following = stop.groups()
    if not marks.endswith("."):
        return True
    word = _LAST_WORD.findall(stop.string[max(0, stop.start() - 12) : stop.start()])[0]
    is_initial = len(word) == 1 and word.isalpha()
    if marks.endswith("..") or is_initial or _ABBREVIATION.fullmatch(word):
        return bool(_OPENER.fullmatch(following))
    return not (word.isdigit() and following[0].islower())


def count_words(text: str) -> int:
    return len(re.findall(r"\w+", text))


def count_capital_words(text: str) -> int:
    """Counts the words in capitals. One with hyphens is one word, and a contraction such as `I'M` is two."""
    return sum(word.isupper() for word in _WORD.findall(_CONTRACTION.sub("", text)))
