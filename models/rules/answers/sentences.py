"""Picks the value out of the words around it, so that `After 3 days he has 28 apples` becomes `28`.

A sentence is cut at its words into runs of maths. Runs that are offered together stay together, and a word
that changes a value stays with it, so that neither `3 or 5` nor `over 5` becomes `5`.
"""

import re
from dataclasses import dataclass, replace

from rewardserve.models.rules.answers import words
from rewardserve.models.rules.answers.notation import BRACES, normalised, without_unicode
from rewardserve.models.rules.answers.statements import (
    DISPLAY,
    MAX_CHARACTERS,
    Statement,
    has_box,
    stated_answer,
    without_stop_tokens,
)
from rewardserve.models.rules.answers.units import UNIT_IN_PROSE

_FORMULA = re.compile(
    rf"{DISPLAY}|(?<![\\\d])\$(?:[^$\n]*[^$\s\\]| [^$\n]+ )\$(?!\d)|\\\(.+?\\\)"
    rf"|\\[a-z]+ ?(?:{BRACES})+|(?<=[_^]){BRACES}",
    re.DOTALL,
)
_BOLD = re.compile(r"(?<![A-Za-z0-9)])(\*\*|__|\*(?=[\d$-]))(?=\S)((?:(?!\1).)+)(?<=\S)\1(?![\d(])")
_MARKUP = re.compile(r"(?<![A-Za-z0-9)])\*\*|\*\*(?![A-Za-z0-9(-])|<<[^<>]*>>|[`\"]|^#+ ")
"""Matches quotes, GSM8K's calculator notes, and any `**` that is no power."""
_CLOSING = re.compile(
    r"(?=((?:(?:```|∎|\$?\\(?:(?:black)?square|qed|Box)\$?|^[-.*]+$"
    r"|(?:^|(?<=[.!?] ))(?:(?:(?:I )?[Hh]ope th|Let me know|Feel free).*|[^.!?\n\d]*\?))\s*)+))\1\Z",
    re.MULTILINE,
)
"""Matches what may follow the last value: the end of a proof, a rule, a pleasantry or a question.

The look-ahead is never retried, as the ways to read a line would multiply. Python 3.10 has no atomic group.
"""
_NUMBERING = re.compile(
    r"\b(?:Step|Case|Part|Lemma|Theorem|Claim|Problem|Question) \(?\d+(?:\.\d+)*(?!\.?\d)\)?"
    r"(?= ?[:.,*]| [A-Za-z]|\Z)"
    r"|(?<=\n)[ #*]*(?:\(\d\d?\)(?= [A-Z]|\Z)|\d\d?[.)](?= \**[A-Z]))"
)
_SENTENCE_END = re.compile(r"(?<!\.)[.?](?=\s|\Z)|!(?= [A-Z])")
_BREAK = re.compile(
    rf"{_SENTENCE_END.pattern}|(?<![\d ]):|:(?= (?!\d)|\Z)|(?<=\d): (?=\d)"
    r"|\\(?:to|implies|Rightarrow)\b|[-=]>|\n|\b[aAI](?= (?!and\b|or\b|is\b)[a-z]{2})"
)
"""Matches what ends a run, other than a word. The colon of a ratio does not."""
_EDGES = re.compile(r"(?:[\s,;:=~')\]]|\\approx|\.(?!\d))*(.*?)(?:[\s,;:(~]|(?<=\d)['-])*", re.DOTALL)
_ARITHMETIC = re.compile(
    r"(?:[^A-Za-z<>,]|(?<=\d),(?=\d{3})|x(?= ?\$?\d))*= *(?=-?\$?[\d.,/]+(?: ?[a-z]{2}|%?\Z))"
)
_SPACE_BEFORE_A_UNIT = re.compile(r"(?<=[\d)]) (?=[A-Za-z]|\\(?:mu|Omega))")
_SPACED_LETTER = re.compile(r"\A(-?[\d.,]+) (?=[A-Za-z])")
"""A response's `12 m` has a unit even in a box, since a model writes the product as `12m`."""

_CHANGE_BEFORE = re.compile(rf"(?:{words.DENIAL}|{words.CHANGES_WHAT_FOLLOWS}) ?\Z", re.IGNORECASE)
_CHANGE_AFTER = re.compile(rf"[ ,(-]{{0,3}}(?:{words.CHANGES_WHAT_PRECEDES})", re.IGNORECASE)
_DENIED = re.compile(rf"{words.DENIAL} \Z", re.IGNORECASE)
_OFFERS = re.compile(
    rf"(?:{words.HEDGE}{words.FILLER}(?:是|可能是?)?|^ if [^.]*(?:\band|\botherwise|\belse|[,;]) )\Z",
    re.IGNORECASE,
)
_LISTS = re.compile(r"(?:(?: [a-z]+){0,2},? (?:and|und|et|и)|[,;]| ?[和与及]) ?")
_COMPUTES = re.compile(
    r" ?(?:to|through|plus|minus|times|over|out of|point|mod(?:ulo)?|choose|(?:divided|multiplied) by"
    r"|(?:more|less) than|to the(?: power(?: of)?)?|(?:with )?(?:a )?remainder(?: of)?|分之|到|至) ?"
)
_CIRCUMSTANCE = re.compile(
    r"(?:\b(?:in|after|before|for|on|at|with|within|per|during|from|every|when|if|where|to [a-z]+|out of"
    r"|of (?:the|his|her|their))"
    r"(?: the| all| those| these)? |\([a-z ,.]*)\Z",
    re.IGNORECASE,
)
_COPULA = re.compile(r"(?:\b(?:is|are|was|be|equals?|equal to)|[=:是为]) ?\Z")
_CONDITION = re.compile(r"\b(?:all|any|every|if|only|even|odd|primes?|not|no|such|form)\b", re.IGNORECASE)
_NEARBY = 60
_LARGEST_FACTORIAL = 12
"""After a larger number, a `!` that ends a sentence is an exclamation mark."""


@dataclass(frozen=True)
class _Run:
    start: int
    end: int
    text: str


def final_expression(text: str) -> str | None:
    """Finds the final answer as LaTeX. If none is marked, it is the value that the last line gives."""
    text = without_stop_tokens(text)
    if (stated := stated_answer(text)) is None:
        return None if has_box(text) else _last_value(text)  # A box that is empty or cut off states nothing.
    if words.holds_no_value(stated.text) and not has_box(text) and "</answer>" not in text:
        later = _last_value(text.rpartition(stated.text)[2]) or ""
        if re.search(r"[\d$]|\\[(\[]", later):
            return later
    return _SPACED_LETTER.sub(r"\1~", _value_of(stated))


def reference_expression(text: str) -> str:
    """Reads a reference as LaTeX. It may be a worked solution, but no other words that matter are dropped."""
    if stated := stated_answer(text):
        return _value_of(stated)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it marks no answer, and has more than {MAX_CHARACTERS} characters")
    is_formula = re.fullmatch(r"\d+!|[-\d.]+(?: [a-z]){2,}", text)  # `2 m g` has no metres or grams.
    return text if is_formula else _lone_value(text)


def is_prose(text: str) -> bool:
    r"""Tells whether the text has two words in a row, outside `\text{...}`."""
    text = re.sub(rf"\\[a-z]+ ?{BRACES}|\b(?:and|or)\b", "0", text)
    pairs = re.finditer(r"(?<![\\\w])(?=([A-Za-z]{2,}) ([A-Za-z]{2,})\b)", text)
    return any(words.is_word(pair[1]) and words.is_word(pair[2]) for pair in pairs)


def _value_of(stated: Statement) -> str:
    if not stated.is_latex:
        return _Sentence(stated.text).value(marked=True) or stated.text.strip("`\"'")
    opening = words.LETTERS.match(sentence := normalised(stated.text).replace("~", " "))
    if opening and opening[1] and words.is_word(opening[1]) and (value := _lone_value(sentence)) != sentence:
        return value
    return stated.text


def _lone_value(text: str) -> str:
    """Takes the words off a sentence's only value, if it is a number or is asserted, and has no condition."""
    sentence = _Sentence(text)
    if len(sentence.runs) != 1 or _CONDITION.search(sentence.masked):
        return text
    [run] = sentence.runs
    before = sentence.masked[: run.start]
    is_asserted = not before.strip() or _COPULA.search(before)
    is_counted = len(before.split()) > 1 and re.fullmatch(r"[-$\d,.]+(?:~.*)?", run.text)
    return (sentence.value(marked=True) if is_asserted or is_counted else None) or text


def _last_value(text: str) -> str | None:
    text = _NUMBERING.sub("", _CLOSING.sub("", text[-MAX_CHARACTERS:]).strip())
    text = re.sub(rf"\n\s*(?={words.HEDGE})|(?<=\bor) *\n\s*", " ", text, flags=re.IGNORECASE)
    if display := re.search(rf"(?:{DISPLAY})\Z", text, re.DOTALL):
        return display[0]
    line = re.sub(r"^[-•*] (?=\D)", "", text.rpartition("\n")[2].strip())
    if line.endswith("?"):
        return None
    if re.fullmatch(r"\d+!", line):
        return line
    if value := _Sentence(line).value(marked=False):
        return value
    has_words = any(words.is_word(each) for each in words.LETTERS.findall(line.rpartition(" ")[0]) if each)
    return None if has_words else line.strip("*`") or None


class _Sentence:
    """A line of text, and the runs of maths in it.

    Words are looked for in `masked`, which has zeros in place of each formula and unit.
    `bare` keeps the units.
    """

    def __init__(self, text: str) -> None:
        text = without_unicode(text)
        bold = [each[2] for each in _BOLD.finditer(text) if ":" not in text[each.end() - 3 : each.end() + 1]]
        self.text = text = _MARKUP.sub("", _BOLD.sub(r"\2", text))
        self.bold = [(text.rfind(each), text.rfind(each) + len(each)) for each in bold if each in text]
        self.bare = _FORMULA.sub(lambda formula: "0" * len(formula[0]), text)
        self.masked = UNIT_IN_PROSE.sub(lambda unit: "0" * len(unit[0]), self.bare)
        self.runs = self._joined([run for run in self._cut() if self._holds_maths(run)])

    def value(self, marked: bool) -> str | None:
        """Chooses among the runs of the last sentence. A marked answer that begins with a value keeps it."""
        runs = [
            run for run in self.runs if re.search(r"[\d\\]|\w ?[=<>+^] ?\w", self.masked[run.start : run.end])
        ]
        if not (runs := runs or [run for run in self.runs[-1:] if _COPULA.search(self._before(run))]):
            return None
        last = [run for run in runs if not _SENTENCE_END.search(self.masked, run.end, runs[-1].start + 1)]
        best = max(reversed(last), key=self._rank)
        if marked and not self._before(runs[0]).strip() and not _COPULA.search(self._before(best)):
            rivals = [run for run in runs if run is runs[0] or self._rank(run) >= self._rank(runs[0])]
            return ", ".join(self._with_changes(run, marked) for run in rivals)
        return self._with_changes(best, marked)

    def _cut(self) -> list[_Run]:
        cuts = [
            each.span() for each in words.LETTERS.finditer(self.masked) if each[1] and self._is_word(each)
        ]
        cuts += [each.span() for each in _BREAK.finditer(self.masked)]
        runs, start = [], 0
        for end, resume in sorted([*cuts, (len(self.text), 0)]):
            if start < end and (inner := _EDGES.fullmatch(self.masked, start, end)) and inner[1]:
                runs.append(self._run(*inner.span(1)))
            start = max(start, resume)
        return runs

    def _is_word(self, letters: re.Match[str]) -> bool:
        """Takes short letters that touch a number or an operator, as in `2at`, for variables.

        Two letters before a number, as in `ni 8`, are a word, since a product begins with its number.
        """
        before, after = self.masked[: letters.start()][-3:], self.masked[letters.end() :][:3]
        touching = re.search(r"[\d+*/^_]\Z| [-+] ", before) or re.match(r"[\d+*/^_]| [-+] ", after)
        is_short = len(letters[0]) < 4 and letters[0].isascii() and letters[0] not in ("is", "are")
        is_particle = re.fullmatch(r"(?!pi)(?:[a-z][aeiou]|[aeiou][a-z]) \d", letters[0] + after[:2])
        return bool(words.is_word(letters[0]) or is_particle) and not (is_short and touching)

    def _run(self, start: int, end: int) -> _Run:
        """Drops a parenthesis of the sentence's own, and the arithmetic that leads up to an equals sign."""
        masked = self.masked[start:end]
        unclosed = len(re.findall(r"[(\[]", masked)) - len(re.findall(r"[)\]]", masked))
        start += unclosed > 0 and masked.startswith("(") and ")" in self.masked[end:]
        end -= unclosed < 0 and masked.endswith(")")
        if arithmetic := _ARITHMETIC.match(self.text, start, end):
            start = arithmetic.end()
        characters = list(self.text[start:end])
        for space in _SPACE_BEFORE_A_UNIT.finditer(self.bare[start:end]):
            if characters[space.start() - 1] != "}":
                characters[space.start()] = "~"
        return _Run(start, end, "".join(characters))

    def _holds_maths(self, run: _Run) -> bool:
        is_subject = len(run.text) == 1 and run.text.isalpha() and self._before(run).endswith(" if ")
        return not is_subject and bool(re.search(r"[\w\\]", self.masked[run.start : run.end]))

    def _joined(self, runs: list[_Run]) -> list[_Run]:
        joined: list[_Run] = []
        for run in runs:
            gap = self.masked[joined[-1].end : run.start] if joined else ""
            if joined and len(gap) <= _NEARBY and _OFFERS.search(gap):
                joiner = " or "
            elif joined and (_LISTS.fullmatch(gap) or _COMPUTES.fullmatch(gap)):
                joiner = gap if _COMPUTES.fullmatch(gap) else ", "
            else:
                joined.append(run)
                continue
            joined[-1] = replace(joined[-1], end=run.end, text=joined[-1].text + joiner + run.text)
        return joined

    def _before(self, run: _Run) -> str:
        return self.masked[max(run.start - _NEARBY, 0) : run.start]

    def _rank(self, run: _Run) -> tuple[bool, ...]:
        """Prefers what is not denied, is in bold, is no mere circumstance, and is a number or is asserted."""
        before = self._before(run)
        is_price = bool(re.match(r"\\?[$€£]\d[^$]*\Z", run.text))
        has_variables = re.search(r"(?<![\\A-Za-z~])[A-Za-z]", run.text)
        return (
            not _DENIED.search(before),
            any(start <= run.start < end for start, end in self.bold),
            is_price or not _CIRCUMSTANCE.search(before),
            not has_variables or "=" in run.text or bool(_COPULA.search(before)),
        )

    def _with_changes(self, run: _Run, marked: bool) -> str:
        """Returns the run with any words beside it that change its value, and without an exclamation mark."""
        before, text = self._before(run), run.text
        if self.masked[run.end - 1] == "!" and re.fullmatch(r"[-$\d.,/]+[^\d!]*!+", text):
            number = text.rstrip("!")
            is_asserted = _COPULA.search(before) or (marked and not before)
            if not (is_asserted and number.isdecimal() and int(number) <= _LARGEST_FACTORIAL):
                text = number
        leading, trailing = _CHANGE_BEFORE.search(before), _CHANGE_AFTER.match(self.masked, run.end)
        if text.startswith(("+ ", "- ")) and not _COPULA.search(before):
            leading = re.search(r"\w+ \Z", before)  # It is the first term of a sum.
        return (leading[0] if leading else "") + text + (trailing[0] if trailing else "")
