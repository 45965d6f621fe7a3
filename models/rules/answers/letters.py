"""Finds the letters that a response to a multiple-choice question chooses.

Markup is first turned into three control characters, so that the patterns need not know each notation.
"""
# ruff: noqa: RUF001

import re
from collections import deque
from dataclasses import dataclass

from rewardserve.models.rules.answers.statements import without_stop_tokens
from rewardserve.models.rules.answers.words import DOUBT, HEDGE

_BOX, _BOLD, _MARKUP = "\x01", "\x02", "\x03"
_NOTATIONS = [
    (re.compile(r"\\(?:boxed|fbox) ?\{|<answer>\s*|\[\[(?=[A-Z]\]\])"), _BOX),
    (re.compile(r"\(([A-J](?:,? ?[A-J]){1,9})\)(?=\.?\Z)"), rf"{_MARKUP}\1{_MARKUP}"),
    (re.compile(r"\s{0,9}</answer>"), f"{_MARKUP}\n"),
    (re.compile(r"\*\*(?=(?:Option )?\(?[A-Z](?:\*\*|[).:]))"), _BOLD),
    (re.compile(r"(?:\\(?:text|math)[a-z]{0,4}|\\[][(),; ]|[*_`${}\"“”]|(?<!\w)'|'(?!\w))+"), _MARKUP),
]
_FULL_WIDTH = str.maketrans("（）：，、。ＡＢＣＤＥ", "():,,.ABCDE", "\r")

_PAD = r"[ \t\x01-\x03]{0,12}"
_VERB = r"(?:is|are|was|seems|would|could|might|may)\b"
_LABEL = rf"(?:[(\[]{_PAD}[A-Za-z]{_PAD}[)\]]|[A-Za-z]\x03?\))"
_BARE = (
    rf"(?:(?![AI] (?!{_VERB}|(?:and|or|because|since|as)\b|[A-Z]\b)\w|I (?:would|could|might|may|was))[A-Z]"
    r"(?![A-Za-z0-9'’+=^]|-\w|\.[A-Za-z])"
    r"|[a-z](?=\x03|\.?[ \t]*(?:\n|\Z)|,| (?:or|and) [a-z]\b)"
    r"|(?=[A-J]{2})A?B?C?D?E?F?G?H?I?J?(?=\x03|\.?[ \t]*(?:\n|\Z)))"
)
"""A letter that is no article, pronoun or abbreviation, or a run such as `ACD`."""
_OPTION = rf"{_PAD}(?:(?i:option|choice|letter)s?{_PAD}|选项)?(?<![A-Za-z0-9'’])(?P<option>{_LABEL}|{_BARE})"
_REJECTED = rf"{_PAD}(?:is|are)(?: not|n't| wrong| incorrect| false)"
_FILLER = (
    rf"(?i:{_PAD},?{_PAD}(?:I think|I believe|it is|it's|it|be|also|therefore|thus|clearly|probably|most"
    r"|likely|definitely|both|either|the answer is)\b){0,4}"
)

_FIRST = re.compile(rf"[\s:\x01-\x03]{{0,20}}(?:[-•] )?{_FILLER},?{_OPTION}(?!{_REJECTED})")
_JOINED = re.compile(
    rf"{_PAD}(?:,? ?(?:and\b|&|和)|[,;/+]|\. (?=[A-Z]\.(?: [A-Z]\.|\s*\Z)|[A-Z]\Z)|(?<!\)) |(?={_LABEL}))"
    rf"{_OPTION}(?!{_PAD}{_VERB}(?! correct))"
)
_LATER_LABEL = re.compile(rf"(?<=[\s\x01-\x03])(?P<option>\(?[A-Z]\)|[A-Z]\.(?= [^\n]))(?!{_PAD}{_VERB})")
_NEXT_LINE = re.compile(
    rf"[^\n]*\n\s*(?:[-•] )?{_PAD}(?P<option>{_LABEL}|[A-Z](?=\x03?(?:[.:]|[ \t]*(?:\n|\Z))))"
    rf"(?!{_PAD}{_VERB})"
)
_CLAUSE_END = re.compile(
    r"(?<!\b[A-Z])\.\s|\n|\b(?:because|since|not|while|whereas|as|rather|unlike|than|which|neither)\b|\Z"
)
_OR_ANOTHER = re.compile(rf"(?<!\b[A-Z] )(?i:{HEDGE}){_FILLER}{_OPTION}")
_DOUBTS = [
    re.compile(
        rf"(?:(?i:{DOUBT}|could be|if not,?|otherwise)|\bOr\b|^or\b){_FILLER},?{_OPTION}", re.MULTILINE
    ),
    re.compile(
        rf"{_OPTION}{_PAD}(?:is also|(?:could|may|might) (?:also )?be) (?:correct|right|possible|the answer)"
    ),
]
_JOINED_BEFORE = re.compile(rf"{_OPTION}{_PAD}(?P<word>,? ?(?:or|and)|[,/])(?: {DOUBT})?{_PAD}\Z")
_DENIED_BEFORE = re.compile(
    rf"(?:\bnot|n't|\bcannot)(?: be| think| believe)?(?: the)?{_PAD}\Z|\b(?:incorrect|wrong|if the) \Z",
    re.IGNORECASE,
)
_REVISES = re.compile(
    r"\b(?:no|wait|wrong|actually|mistake|correction|reconsider\w*|instead)\b", re.IGNORECASE
)

_MARKER = re.compile(
    rf"(?P<firm>\x01|\bfinal answer{_PAD}(?:is\b|:|(?=\n)))"
    r"|\b(?:answers?(?: to (?:this|the|your) question)?"
    r"|(?:correct|right|best|my) (?:option|choice|letter)s?)"
    rf"{_PAD}(?:is\b|are\b|(?:would|must|should) be\b|[:=–—]|- |(?=\n))|答案{_PAD}[是为:]|故选"
    rf"|^{_PAD}(?:option|choice){_PAD}:|^####",
    re.IGNORECASE | re.MULTILINE,
)
_PART = rf"{_PAD}\(?[a-z]\)[^\n]{{100}}"
"""Matches the working for one part of a question, as in `(a) The voltage is given by ...`."""
_UNMARKED = [
    re.compile(
        rf"(?={_OPTION}[^\n.]{{0,40}}? (?:is|are) (?:the )?(?:correct|right|best|answer)\b)(?<![^\s])(?=\S)"
        r"|\bI(?: would| will|'d|'ll)? (?:choose|pick|select|go with|say)\b"
        r"|\b(?:correspond(?:s|ing)? to|closest to|matches)(?= (?:option|choice) | \([A-Z]\))"
        r"|\bmak(?:es|ing)(?= (?:option )?\([A-Z]\) (?:the )?(?:correct|right|best)\b)"
    ),
    re.compile(
        rf"(?:^|\b(?:(?<!answer )is|be|[Ss]o|[Tt]hus|[Tt]herefore|[Hh]ence)\b[,:]?|'s)"
        rf"(?={_OPTION}{_PAD}\.?{_PAD}$)",
        re.MULTILINE,
    ),
    re.compile(
        rf"\A(?!{_PART})(?={_OPTION}(?:(?<=[)\]])|{_PAD}(?:[-–—.,:;/&(\n]|(?:and|or|because)\b|[A-Z]\b|\Z)))"
    ),
    re.compile(rf"^(?!{_PART})(?={_PAD}(?:{_LABEL}|[A-Z]\x03?[.:] ))|(?=\x02)", re.MULTILINE),
    re.compile(r"\b(?:is|be)(?= \([A-Z]\))"),
    re.compile(r"\b[Aa]nswer(?: is|:)(?:(?!\bnot\b)[^\n(]){1,80}(?=\((?:option )?[A-Z]\)\.?\Z)"),
]
"""Where a choice may begin in a response with no marker, the surest first."""

_MAX_STATEMENTS = 64
_NEAR = 300


@dataclass(frozen=True)
class Choice:
    """The letters of one statement, or of several that stand side by side."""

    letters: frozenset[str]
    hedges: bool
    """True if it offers its letters as alternatives, as in `A or B`."""
    start: int
    end: int
    is_firm: bool = False

    def beside(self, later: "Choice", gap: str) -> "Choice":
        hedges = self.hedges or later.hedges or bool(re.search(HEDGE, gap, re.IGNORECASE))
        return Choice(self.letters | later.letters, hedges, self.start, later.end, later.is_firm)


def chosen(response: str) -> Choice | None:
    """Reads the last marked choice. Without one, all that look like a choice count together."""
    text = without_stop_tokens(response).strip().translate(_FULL_WIDTH)
    text = _without_numbering(text)
    for notation, sign in _NOTATIONS:
        text = notation.sub(sign, text)
    for starts in (_MARKER, *_UNMARKED):
        found = (_choice_after(each) for each in deque(starts.finditer(text), _MAX_STATEMENTS))
        if choices := [each for each in found if each]:
            choice = choices.pop()
            for earlier in reversed(choices):
                gap = text[earlier.end : choice.start]
                if starts is _MARKER and _replaces(choice, earlier, gap):
                    break
                choice = earlier.beside(choice, gap)
            return choice
    return None


def _without_numbering(text: str) -> str:
    """Replaces letters that number a question's parts: `(i)` beside `(ii)`, `(a)` and `(b)` beside `(C)`."""
    if re.search(r"\bii\)|^II\. ", text, re.MULTILINE):
        text = re.sub(r"\bi(?=\))|^I(?=\. )", "1", text, flags=re.MULTILINE)
    if all(re.search(label, text) for label in (r"\ba\)", r"\bb\)", r"\([A-Z]\)")):
        text = re.sub(r"\b[a-z](?=\))", "1", text)
    return text


def _replaces(later: Choice, earlier: Choice, gap: str) -> bool:
    if len(gap) > _NEAR or _REVISES.search(gap):
        return True
    return later.is_firm and not earlier.is_firm and not re.search(rf"\bor{_PAD}\Z", gap)


def _choice_after(start: re.Match[str]) -> Choice | None:
    text = start.string
    before = text[max(0, start.start() - 40) : start.start()]
    if _DENIED_BEFORE.search(before) or not (last := _FIRST.match(text, start.end())):
        return None
    options = [last["option"]]
    leading = text[max(0, last.start("option") - 20) : last.start("option")].rpartition("\n")[2]
    begins_line = not leading.strip(" -•\x01\x02\x03")
    while len(options) < _MAX_STATEMENTS and (more := _next_option(last, begins_line)):
        options.append((last := more)["option"])
    after = text[last.end() : last.end() + _NEAR]
    clause = _CLAUSE_END.split(after.removeprefix(".") if begins_line else after)[0]
    options += _LATER_LABEL.findall(clause)
    guesses = [*_OR_ANOTHER.findall(clause), *(each for doubt in _DOUBTS for each in doubt.findall(after))]
    if joined := _JOINED_BEFORE.search(before):
        (guesses if "or" in joined["word"] else options).append(joined["option"])
    letters = frozenset(re.findall("[A-Z]", "".join(options + guesses).upper()))
    return Choice(letters, bool(guesses), start.start(), last.end(), start.lastgroup == "firm")


def _next_option(last: re.Match[str], begins_line: bool) -> re.Match[str] | None:
    """Finds an option that is joined to the last, or that continues a list of them on the next line."""
    if joined := _JOINED.match(last.string, last.end()):
        return joined
    below = _NEXT_LINE.match(last.string, last.end())
    return below if below and (begins_line or below[0].count("\n") == 1) else None
