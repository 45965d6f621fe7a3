"""A stand-in for a group judge, whose grades show which responses it saw together."""

import re

from tests.support.models.questions import chat_reply


def question_in(body):
    return body["messages"][-1]["content"]


def responses_in(body):
    """The responses by their labels, in the order shown."""
    return dict(re.findall(r"<response (\w+)>\n(.*?)\n</response \1>", question_in(body), re.DOTALL))


def grade_by_length(body, before=""):
    """Grades each response with the number of shorter ones beside it."""
    responses = responses_in(body)
    lengths = sorted(map(len, responses.values()))
    grades = [f"[[{label}: {lengths.index(len(text))}]]" for label, text in responses.items()]
    return chat_reply(before + "\n".join(reversed(grades)))
