r"""Finds the final answer in a response, in time that grows only linearly with its length.

Only the last of these counts: a run of `\boxed{...}`, or what follows a marker such as `Final answer:`.
With neither, it is the last value on the last line. `<answer>` tags confine the search.
"""

import re
from decimal import Context, Decimal, Inexact
from fractions import Fraction

_MAX_CHARACTERS = 1000
_MAX_BOXES = 32

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_JOINER = re.compile(r"(?:[\s,;$*=}]|\\[][(),; ]|\\q?quad|\\text\{|\b(?:and|or|[a-zA-Z](?:_\d)?)\b)*")
_FIRM_MARKER = re.compile(
    r"final answer\**(?: is\b:?|:)|^[ *#]{0,8}answer\**:"
    r"|^####(?= ?-?\$?[\d.,/]+ *$)|^(?-i:A):(?=.*\Z)",  # As in GSM8K's solutions.
    re.IGNORECASE | re.MULTILINE,
)
_LOOSE_MARKER = re.compile(r"\banswer\**(?: is\b:?|:)|####(?= ?-?\$?[\d.,/]+\Z)", re.IGNORECASE)
_CLAUSE_END = re.compile(r"\.\**(?:\s|$)|,? (?:because|since|which)\b|, not\b| \((?=[\d ]*[a-z]{2,} )|\n")
_DISPLAY = r"\$\$[^$]+\$\$|\\\[(?:(?!\\\]).)+\\\]"

_FORMULA = rf"{_DISPLAY}|(?<![\\\d])\$[^$\n]*[^$\s\\]\$(?!\d)|\\\(.+?\\\)"
_NUMBER = r"(?<![\w.])-?(?:\\?[$€£])?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:/\d+)?(?:\\?%)?"
_VALUE = re.compile(f"{_FORMULA}|{_NUMBER}", re.DOTALL)
_WORDS = re.compile(r"[A-Za-z ,:']*[.!]?")
_MATHS_WORDS = "pi|sqrt|sinh?|cosh?|tanh?|cot|sec|csc|log|ln|exp|mod|inf|infinity"
_CHANGES_A_VALUE = re.compile(
    rf"\b(?:{_MATHS_WORDS}|not|than|least|most|minus|negative|squared|cubed|factorial|hundred|thousand"
    r"|[mb]illion|[b-z])\b"
)
_WORD = re.compile(rf"(?<![\\\w{{])(?!(?:{_MATHS_WORDS})\b)[A-Za-z]{{2,}}\b")
_PROSE = re.compile(f"{_WORD.pattern},? {_WORD.pattern}")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}")
_DECORATION = re.compile(r"\\(?:left|right)\b|(?<!\\)\\[,;! ]|\\?[$€£]|(?<!\\)\\[][()]")
_GROUPED_DIGITS = re.compile(r"-?[1-9]\d{0,2}(?:(?:, (?=000)|,|\{,\}| )\d{3})+(?:\.\d+)?")
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d{1,40}/[1-9]\d{0,39}|\d{1,40}(?:\.\d{1,40})?|\.\d{1,40})", re.ASCII)


def final_answer(text: str) -> str | None:
    r"""The final answer, spelt so that `$1,000.00` equals `1000` and `\dfrac{2}{4}` equals `0.5`."""
    if (answer := final_expression(text)) is None:
        return None
    answer = re.sub(r"\\[dt]frac", r"\\frac", _TEXT.sub(r"\1", answer))
    answer = re.sub(r"\\frac\{(-?\d+)\}\{(\d+)\}|\\frac(\d)(\d)", _slashed, bare_value(answer))
    answer = re.sub(r" (?!\w)|(?<!\w) ", "", answer)
    return _plain_number(answer) if _PLAIN_NUMBER.fullmatch(answer) else answer or None


def final_expression(text: str) -> str | None:
    """The final answer as it was written, without units or delimiters."""
    answer = stated_answer(text)
    if answer is None and not _BOX.search(text):  # A box that is empty or cut off states nothing.
        answer = _last_value(text)
    return bare_value(answer or "") or None


def stated_answer(text: str) -> str | None:
    """What the text marks as its answer, word for word."""
    before, closed, _ = text.rpartition("</answer>")
    tagged = bool(closed) and "<answer>" in before
    text = (before.rpartition("<answer>")[2] if tagged else text).strip()
    boxes = [found.span() for found in _BOX.finditer(text)][-_MAX_BOXES:]
    markers = [*_FIRM_MARKER.finditer(text, boxes[-1][0] if boxes else 0)]
    if boxes and not markers:
        return _boxed(text, boxes)
    if markers := markers or [*_LOOSE_MARKER.finditer(text)]:
        text = _clause(text[markers[-1].end() :])
    elif not tagged:
        return None
    return text if 0 < len(text) <= _MAX_CHARACTERS else None


def bare_value(answer: str) -> str:
    """`She makes $1,800 a day` is `1800`. Anything but a lone value among words keeps its words."""
    values = [*_VALUE.finditer(answer)] if len(answer) <= _MAX_CHARACTERS else []
    if len(values) == 1:
        before, after = answer[: values[0].start()], answer[values[0].end() :]
        words = f"{before} {after}".replace("*", "") if "**" in before else f"{before} {after}"
        if _WORDS.fullmatch(words) and not after[:1].isalpha() and not _CHANGES_A_VALUE.search(words):
            answer = values[0].group()
    answer = " ".join(_DECORATION.sub("", answer).replace("\N{MINUS SIGN}", "-").split()).removesuffix(".")
    return re.sub(r"[{,} ]", "", answer) if _GROUPED_DIGITS.fullmatch(answer) else answer


def is_prose(text: str) -> bool:
    r"""Whether it has two words in a row, outside `\text{...}`."""
    return bool(_PROSE.search(_TEXT.sub("0", text)))


def _boxed(text: str, boxes: list[tuple[int, int]]) -> str | None:
    """Boxes side by side are one answer in several parts, so that offering two guesses does not pay."""
    parts: list[str] = []
    following = None
    for start, inside in reversed(boxes):
        end = _closing_brace(text, inside)
        if end is None or (following is not None and not _only_joins(text, end + 1, following)):
            break
        parts.insert(0, text[inside:end].strip())
        following = start
    answer = ", ".join(dict.fromkeys(parts))
    return answer if 0 < len(answer) <= _MAX_CHARACTERS else None


def _only_joins(text: str, start: int, end: int) -> bool:
    return 0 <= end - start <= _MAX_CHARACTERS and bool(_JOINER.fullmatch(text[start:end]))


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for found in _BRACE.finditer(text, start, start + _MAX_CHARACTERS):
        depth += {"{": 1, "}": -1}.get(found.group(), 0)
        if not depth:
            return found.start()
    return None


def _clause(text: str) -> str:
    text = text.lstrip("*: \t\r\n")[: _MAX_CHARACTERS + 1]
    if display := re.match(_DISPLAY, text, re.DOTALL):
        return display.group()
    return _CLAUSE_END.split(text, maxsplit=1)[0].strip("* \t\r")


def _last_value(text: str) -> str | None:
    """A last line that is not a sentence; or in a sentence, the last formula or stretch of figures."""
    if display := re.search(rf"(?:{_DISPLAY})\Z", text.rstrip()[-_MAX_CHARACTERS:], re.DOTALL):
        return display.group()
    line = text.rstrip().rpartition("\n")[2].strip()
    if len(line) <= _MAX_CHARACTERS and not _WORD.search(line.rpartition(" ")[0]):
        return line.strip("*")
    line = line[-_MAX_CHARACTERS:]
    values = _VALUE.findall(line)
    if values and re.fullmatch(_FORMULA, values[-1]):
        return str(values[-1])
    figures = [part for part in re.split(rf"{_WORD.pattern}|[=:]|\. |>>", line) if re.search(r"\d", part)]
    return figures[-1].strip(" ,*!") if figures else None


def _slashed(fraction: re.Match[str]) -> str:
    whole = fraction.string.lstrip("-") == fraction.group()
    return "/".join(filter(None, fraction.groups())) if whole else fraction.group()


def _plain_number(written: str) -> str:
    value = Fraction(written)
    context = Context(prec=200, traps=[Inexact])
    try:
        return format(context.divide(Decimal(value.numerator), Decimal(value.denominator)), "f")
    except Inexact:
        return str(value)
