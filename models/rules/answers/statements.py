r"""Finds what a response marks as its answer: a `\boxed{...}`, or what follows a marker such as `Answer:`.

Only the last statement counts, and `<answer>` tags confine the search. Statements that are offered side by
side count as one answer, so that a second guess does not pay.
"""
# ruff: noqa: RUF001

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rewardserve.models.rules.answers.words import DOUBT, FILLER, HEDGE, holds_no_value

MAX_CHARACTERS = 1000
DISPLAY = r"\$\$[^$]+\$\$|\\\[(?:(?!\\\]).)+\\\]"
_MAX_STATEMENTS = 32
_MAX_GAP = 80

_STOP_TOKEN = re.compile(
    r"(?:<[|｜][^<>\s]{1,40}>|<[^<>\s]{1,40}\|>|\[\|\w{1,40}\|\]|</s>|\[e~\["
    r"|[<\[](?:\w{1,9}:)?(?:eos|eot|eod|pad|sep|end_?of_?\w{1,20}|(?:special|extra_id)_\d{1,3})[>\]])\Z",
    re.IGNORECASE,
)
_TAG = re.compile(r"<answer>([^<]*(?:<(?!/?answer>)[^<]*)*)</answer>")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox) ?\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER = "(?:answer|antwort|respuesta|resposta|risposta|réponse|ответ|答案|答え?|정답|답)"
_FIRM_MARKER = re.compile(
    rf"final answer\**(?: is\b:?|:)|^[ *#]{{0,8}}{_ANSWER}\** ?[:：]|\"(?:final_)?answer\" ?:"
    r"|^[ *#]{0,8}(?:final )?answer[ *\r]{0,8}$|最终答案\**[是为:：]"
    r"|^####(?= ?-?\$?[\d.,/]+ *$)|^(?-i:A):(?=.*\Z)",  # As in GSM8K's solutions.
    re.IGNORECASE | re.MULTILINE,
)
_LOOSE_MARKER = re.compile(
    r"(?<!this )\banswer\**(?: is\b:?|:)|答案\**[是为:：]|####(?= ?-?\$?[\d.,/]+\Z)", re.IGNORECASE
)
_OPENING = re.compile(r"[*:：\s]*(?:```\w*\n\s*)?")
_JSON_VALUE = re.compile(r'"((?:[^"\\]|\\.)*)"|(\[[^]]*\]|[^,}\n]*)')
_BULLETS = re.compile(r"(?:\s*\n *[-•*] +.+)+")
_CLAUSE_END = re.compile(
    r"(?<![.\\])\.\**(?=\s|$)|。|,? (?:because|since|which)\b|, not\b| \((?=[\d ]*[a-z]{2,} )|\n|\Z"
)
_SENTENCE_OPENER = r"(?:I[tnf]?|Its|Th(?:e|is|at|ey|ese|ere)|S?[Hh]e|We|An?|As|Because|Since)[ ']"
_ABBREVIATION = re.compile(
    r"\b(?:(?:St|Mt|Ft|Dr|Mrs?|Ms|Prof|Rev|Gen|Col|Capt|Lt|Sgt|Sen|Gov|Bros|vs?|sq|cu|Rs|approx"
    r"|[A-Z](?=\. [A-Z]\.)|(?<=[A-Z]\.)[A-Z]|(?<=[A-Z]\. )[A-Z]"
    rf"|(?:No|Vol|Op)(?=\. \d)|[A-Z][a-z]+ [A-Z](?!\. {_SENTENCE_OPENER}))(?=\. ))"
)
_SECOND_GUESS = re.compile(
    rf"[\s*(,]*(?:or\b|(?:(?:but|though|it) )*{HEDGE}{FILLER}\S+ *$)", re.IGNORECASE | re.MULTILINE
)

_SPACING = r"[\s$*]|\\[][(),; ]|\\q?quad"
_JOINS = re.compile(
    rf"(?:\n *\d\d?[.)]|{_SPACING}|[-•|.,;/=}}、，和]|\\text\{{|\b(?:and|or|[a-zA-Z](?:_\d)?)\b)*"
)
_RESTATES = re.compile(rf"(?:{_SPACING})*=(?:{_SPACING})*")
_LISTS = re.compile(r"[^.\n]*\band\b[^.\n]*")
_MOVES_ON = re.compile(
    r"\b(?:no|not|wait|wrong|actually|mistake|correct\w*|so|thus|hence|therefore|then|giv\w+|get|final\w*"
    r"|equivalently|approximately|about|simplif\w+)\b|\\approx",
    re.IGNORECASE,
)
_GUESS = r"-?\d+(?:/\d+)?"
_GUESS_BEFORE = re.compile(
    rf"(?:^|[a-z:] )\$?({_GUESS})\$?,? \(?or (?:{DOUBT} )?(?:{_SPACING})*\Z", re.IGNORECASE | re.MULTILINE
)
_GUESS_AFTER = re.compile(
    rf"(?:{_SPACING}|[.,(])*(?:(?:or,? |but )?(?:it )?{DOUBT}{FILLER}\$?(-?\d[\d./]*\b)"
    rf"|or \$?({_GUESS})\$?\)?\.?$)",
    re.IGNORECASE | re.MULTILINE,
)
_DENIAL = re.compile(
    rf"(?:^|\b(?:answer|it|this)\b[a-z' ]{{0,9}}?)(?:\bnot|n't|\bcannot)(?: be)? (?:{_SPACING})*\Z",
    re.IGNORECASE | re.MULTILINE,
)
"""Matches `the answer is not`. A question may well ask for what `x cannot be`."""


@dataclass(frozen=True)
class Statement:
    """An answer as the response wrote it."""

    text: str
    start: int = 0
    end: int = 0
    is_latex: bool = False
    longer: tuple[str, ...] = ()
    """The same answer with more of its line, in case a full stop or a `which` belongs to it."""


def without_stop_tokens(text: str) -> str:
    """Removes the stop and padding tokens that a decoder left at the end, such as `<|im_end|>`."""
    end = len(text)
    while True:
        while end and text[end - 1].isspace():
            end -= 1
        if not (token := _STOP_TOKEN.search(text, max(end - 50, 0), end)):
            return text[:end]
        end = token.start()


def has_box(text: str) -> bool:
    return bool(_BOX.search(text))


def stated_answer(text: str) -> Statement | None:
    """Finds what the text marks as its answer, word for word."""
    text = without_stop_tokens(text)
    tags = [
        replace(_untagged(tag[1].strip()) or Statement(tag[1].strip()), start=tag.start(), end=tag.end())
        for tag in _last(_TAG.finditer(text))
    ]
    answer = _with_guesses(text, tags) if tags else _untagged(text.lstrip())
    return answer if answer and 0 < len(answer.text) <= MAX_CHARACTERS else None


def _untagged(text: str) -> Statement | None:
    """Prefers a firm marker after the last box, then that box or else a loose marker. Prose gives way."""
    boxes = _last(_BOX.finditer(text))
    found = _marked(text, _FIRM_MARKER.finditer(text, boxes[-1].start() if boxes else 0))
    if boxes:
        found.append(_with_guesses(text, [_boxed(box) for box in boxes]))
    else:
        found += _marked(text, _LOOSE_MARKER.finditer(text))
    with_values = (each for each in found if not holds_no_value(each.text[:MAX_CHARACTERS]))
    return next(with_values, found[0] if found else None)


def _last(matches: Iterable[re.Match[str]]) -> list[re.Match[str]]:
    return list(deque(matches, _MAX_STATEMENTS))


def _boxed(box: re.Match[str]) -> Statement:
    """Reads a box, which states nothing if it is cut off."""
    depth = 1
    for brace in _BRACE.finditer(box.string, box.end(), box.end() + MAX_CHARACTERS):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return Statement(box.string[box.end() : brace.start()].strip(), box.start(), brace.end(), True)
    return Statement("", box.start(), len(box.string))


def _marked(text: str, markers: Iterable[re.Match[str]]) -> list[Statement]:
    """Returns the statement after each marker, the last first."""
    found: list[Statement] = []
    for marker in _last(markers):
        first, *longer = _clauses(marker)
        statement = Statement(first, marker.start(), marker.end(), longer=tuple(longer))
        if found and len(gap := text[found[0].end : marker.start()]) <= _MAX_GAP:
            earlier, between = found[0], gap.strip()
            is_in_a_row = between and between == earlier.text.rpartition(" or ")[2]
            is_same_marker = text[earlier.start : earlier.end] == marker[0]
            if _offers_another(gap) or (is_in_a_row and is_same_marker and between != first):
                statement = replace(statement, text=f"{earlier.text} or {first}", longer=())
        found.insert(0, statement)
    return found


def _clauses(marker: re.Match[str]) -> Iterator[str]:
    """Yields the text after a marker up to each place where the answer may end, the nearest first."""
    text = marker.string[marker.end() : marker.end() + 2 * MAX_CHARACTERS]
    if bullets := _BULLETS.match(text.lstrip("*: ")):
        text = ", ".join(line.strip()[2:] for line in bullets[0].split("\n") if line.strip())
    text = _OPENING.sub("", text, count=1)[: MAX_CHARACTERS + 1]
    if marker[0].startswith('"') and (value := _JSON_VALUE.match(text)):
        yield (value[1] or value[2] or "").strip()
        return
    if (display := re.match(DISPLAY, text, re.DOTALL)) and not _SECOND_GUESS.match(text, display.end()):
        yield display[0]
        return
    abbreviated = {each.end() for each in _ABBREVIATION.finditer(text)}
    for end in _CLAUSE_END.finditer(text):
        if end.start() in abbreviated or _SECOND_GUESS.match(text, end.end()):
            continue
        clause = text[: end.start()].strip("* \t\r\n")
        if end[0] and re.search(r"\bor\Z", clause[-3:]):
            continue
        yield clause
        if end[0].startswith("."):
            yield f"{clause}."
        if end[0] == "\n":
            return


def _with_guesses(text: str, statements: list[Statement]) -> Statement:
    """Joins the last statement to those that are offered beside it, and to a bare `or 3`."""
    first = last = statements[-1]
    if not last.text or _DENIAL.search(text, max(last.start - _MAX_GAP, 0), last.start):
        return Statement("")
    parts = [last.text]
    for earlier in reversed(statements[:-1]):
        if earlier.end > first.start or not _is_beside(text[earlier.end : first.start]):
            break
        parts.insert(0, earlier.text)
        first = earlier
    if before := _GUESS_BEFORE.search(text, max(first.start - _MAX_GAP, 0), first.start):
        parts.insert(0, before[1])
    if after := _GUESS_AFTER.match(text[last.end : last.end + _MAX_GAP]):
        parts.append(after[1] or after[2])
    parts = [*dict.fromkeys(filter(None, parts))]
    return last if len(parts) == 1 else Statement(", ".join(parts), is_latex=last.is_latex)


def _is_beside(gap: str) -> bool:
    """Tells whether the text between two statements offers both. An equals sign restates one value."""
    if len(gap) > MAX_CHARACTERS or _RESTATES.fullmatch(gap):
        return False
    if _JOINS.fullmatch(gap):
        return True
    return len(gap) <= _MAX_GAP and bool(
        _offers_another(gap) or (_LISTS.fullmatch(gap) and not _MOVES_ON.search(gap))
    )


def _offers_another(gap: str) -> bool:
    return bool(re.search(HEDGE, gap, re.IGNORECASE)) and not _MOVES_ON.search(gap)
