"""One function for each type of instruction. Its parameters after the text are IFEval's `kwargs`."""

import json
import re
from collections.abc import Callable

from rewardserve.models.rules.instructions.counting import count_capital_words, count_sentences, count_words
from rewardserve.models.rules.instructions.language import language_of

_FIXED_ANSWERS = ("My answer is yes.", "My answer is no.", "My answer is maybe.")
_POSTSCRIPTS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}


def _holds(count: int, relation: str, bound: int) -> bool:
    return count < bound if relation == "less than" else count >= bound


def _occurrences(part: str, text: str) -> int:
    return text.lower().count(part.lower())


def _parts(text: str, divider: str) -> list[str]:
    """Splits at a divider, which may also open and close the text. Gives nothing if a part is blank."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else []


def has_keywords(text: str, keywords: list[str]) -> bool:
    return all(_occurrences(keyword, text) for keyword in keywords)


def keyword_frequency(text: str, keyword: str, relation: str, frequency: int) -> bool:
    return _holds(_occurrences(keyword.strip(), text), relation, frequency)


def avoids_words(text: str, forbidden_words: list[str]) -> bool:
    return not re.search(
        rf"(?<!\w)(?:{'|'.join(map(re.escape, forbidden_words))})(?!\w)", text, re.IGNORECASE
    )


def letter_frequency(text: str, letter: str, let_relation: str, let_frequency: int) -> bool:
    return _holds(_occurrences(letter, text), let_relation, let_frequency)


def is_in_language(text: str, language: str) -> bool:
    return language_of(text) == language


def sentence_count(text: str, relation: str, num_sentences: int) -> bool:
    return _holds(count_sentences(text), relation, num_sentences)


def paragraph_count(text: str, num_paragraphs: int) -> bool:
    return len(_parts(text, "***")) == num_paragraphs


def word_count(text: str, relation: str, num_words: int) -> bool:
    return _holds(count_words(text), relation, num_words)


def paragraph_begins_with(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [part for part in text.split("\n\n") if part.strip()]
    if len(paragraphs) != num_paragraphs:
        return False
    opening = paragraphs[nth_paragraph - 1].split()[0].lstrip("'\"")
    return re.split("[.,?!'\"]", opening)[0].lower() == first_word.lower()


def placeholder_count(text: str, num_placeholders: int) -> bool:
    return len(re.findall(r"\[[^][\n]*\]", text)) >= num_placeholders


def has_postscript(text: str, postscript_marker: str) -> bool:
    marker = postscript_marker.strip()
    return bool(re.search(_POSTSCRIPTS.get(marker, re.escape(marker)), text, re.IGNORECASE))


def bullet_count(text: str, num_bullets: int) -> bool:
    return len(re.findall(r"^[^\S\n]*(?:-|\*[^*])", text, re.MULTILINE)) == num_bullets


def gives_a_fixed_answer(text: str) -> bool:
    return sum(answer in text for answer in _FIXED_ANSWERS) == 1


def highlight_count(text: str, num_highlights: int) -> bool:
    spans = [*re.findall(r"\*([^*\n]*)\*", text), *re.findall(r"\*\*([^*\n]*)\*\*", text)]
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def section_count(text: str, section_spliter: str, num_sections: int) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d", text)) >= num_sections


def is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(?i:json)?|```\Z", "", text).strip())
    except (ValueError, RecursionError):
        return False
    return True


def has_title(text: str) -> bool:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def gives_two_responses(text: str) -> bool:
    responses = _parts(text, "******")
    return len(responses) == len(set(responses)) == 2


def begins_with_prompt(text: str, prompt_to_repeat: str) -> bool:
    return text.lower().startswith(prompt_to_repeat.strip().lower())


def ends_with(text: str, end_phrase: str) -> bool:
    return text.strip('"').lower().endswith(end_phrase.strip().lower())


def capital_word_count(text: str, capital_relation: str, capital_frequency: int) -> bool:
    return _holds(count_capital_words(text), capital_relation, capital_frequency)


def is_english_in_capitals(text: str) -> bool:
    return text.isupper() and language_of(text) == "en"


def is_english_in_lower_case(text: str) -> bool:
    return text.islower() and language_of(text) == "en"


def has_no_comma(text: str) -> bool:
    return "," not in text


def is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] == '"'


CHECKS: dict[str, Callable[..., bool]] = {
    "keywords:existence": has_keywords,
    "keywords:frequency": keyword_frequency,
    "keywords:forbidden_words": avoids_words,
    "keywords:letter_frequency": letter_frequency,
    "language:response_language": is_in_language,
    "length_constraints:number_sentences": sentence_count,
    "length_constraints:number_paragraphs": paragraph_count,
    "length_constraints:number_words": word_count,
    "length_constraints:nth_paragraph_first_word": paragraph_begins_with,
    "detectable_content:number_placeholders": placeholder_count,
    "detectable_content:postscript": has_postscript,
    "detectable_format:number_bullet_lists": bullet_count,
    "detectable_format:constrained_response": gives_a_fixed_answer,
    "detectable_format:number_highlighted_sections": highlight_count,
    "detectable_format:multiple_sections": section_count,
    "detectable_format:json_format": is_json,
    "detectable_format:title": has_title,
    "combination:two_responses": gives_two_responses,
    "combination:repeat_prompt": begins_with_prompt,
    "startend:end_checker": ends_with,
    "startend:quotation": is_quoted,
    "change_case:capital_word_frequency": capital_word_count,
    "change_case:english_capital": is_english_in_capitals,
    "change_case:english_lowercase": is_english_in_lower_case,
    "punctuation:no_comma": has_no_comma,
}
"""Each check is given a text with no white space around it."""


def gives_every_fixed_answer(text: str) -> bool:
    return all(answer in text for answer in _FIXED_ANSWERS)
