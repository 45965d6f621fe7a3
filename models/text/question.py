"""A question about one response or several, which the operator words and a language model answers."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rewardserve.models.core.constraints import is_constraints
from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Message, Pair
from rewardserve.models.core.records import Record
from rewardserve.models.core.validation import unknown_keys
from rewardserve.models.text import reasoning
from rewardserve.models.text.dropped import dropped
from rewardserve.models.text.templates.chat_template import nonce

PAIR_FIELDS = ("principle", "reference", "context")
CRITERIA = (
    "{% if context %}About the user:\n{{ context }}\n\n{% endif %}"
    "{% if reference is defined %}Reference answer:\n{{ reference }}\n\n{% endif %}"
    "{% if principle %}Principle to judge by:\n{{ principle }}\n\n{% endif %}"
)
"""A part of a template that shows those of `PAIR_FIELDS` that a pair has."""

TOOLS = "{% if tools %}Tools that the assistant could call:\n{{ tools }}\n\n{% endif %}"
"""A part of a template that shows a pair's tools."""

CANDIDATES = (
    "Request:\n{{ prompt }}\n\n"
    + CRITERIA
    + "Response {{ labels[0] }}:\n{{ a }}\n\nResponse {{ labels[1] }}:\n{{ b }}\n\n"
)
QUOTED = "Request:\n{{ prompt }}\n\n" + CRITERIA + "Response:\n{{ response }}\n\n"

_SINGLE_BRACES = re.compile(r"(?<!\{)\{(\w+)\}")


@dataclass(frozen=True)
class QuestionSettings(Record):
    """The settings of a kind that puts a question to a language model."""

    prompt_template: str | None = None
    """A Jinja template for the question, which is a user turn. By default the kind uses its own wording."""
    system_prompt: str | None = None
    """A system turn that goes before the question."""
    prefill: str | None = None
    """The start of the model's reply, such as an empty think block. Special tokens in it are real."""
    follow_up: bool = False
    """Asks in a further turn of the judged conversation, instead of quoting it. It suits one response."""
    principle: str | None = None
    """The principle to judge by, for pairs that have none."""


@dataclass(frozen=True)
class Quoted(Pair):
    """Candidates joined into one pair, whose response has each one's transcript as a message."""

    candidates: Sequence[Pair] = ()

    @classmethod
    def of(cls, candidates: Sequence[Pair]) -> "Quoted":
        joined = _with_responses(candidates[0], [_transcript(pair.response) for pair in candidates])
        return cls(**{**vars(joined), "candidates": candidates})


class _Absent(StrictUndefined):
    """A field that the pair lacks. A template may test for it, but not write it."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class Question:
    """Words a question from a template. Callers' text enters as values, and is never read as template."""

    def __init__(
        self,
        settings: QuestionSettings,
        default_template: str,
        slots: Sequence[str] = ("response",),
        labels: Sequence[str] = (),
        constants: Mapping[str, Any] | None = None,
        subjects: Mapping[str, Any] | None = None,
    ) -> None:
        """Compiles the template. `slots` name each response, and `candidates` takes all, with `labels`.

        `subjects` are variables that change from one question to the next, each with a sample value. A kind
        sets them with `about`.
        """
        self.settings = settings
        self.source = settings.prompt_template or default_template
        self._slots = tuple(slots)
        self._labels = tuple(labels)
        self._constants = {name: value for name, value in (constants or {}).items() if value is not None}
        self._subjects = dict(subjects or {})
        environment = ImmutableSandboxedEnvironment(undefined=_Absent, keep_trailing_newline=True)
        try:
            self._template = environment.from_string(self.source)
            self.variables = meta.find_undeclared_variables(environment.parse(self.source))
        except TemplateSyntaxError as error:
            raise LoadError(f"prompt_template is not valid Jinja: {error.message}") from None
        self.fields = tuple(name for name in (*PAIR_FIELDS, "tools") if name in self.variables)
        always = ["prompt", "turns", *slots, *PAIR_FIELDS, "tools", "labels"]
        self._check([*always, *(constants or ()), *self._subjects])

    @property
    def quotes_responses(self) -> bool:
        """Tells whether the question quotes the responses, or leaves the conversation its own turns."""
        return not self.settings.follow_up

    def disagreement(self, candidates: Sequence[Pair]) -> ItemError | None:
        """Returns an error if the candidates differ in a field that the question shows once."""
        for name in self.fields:
            if any(getattr(pair, name) != getattr(candidates[0], name) for pair in candidates):
                return ItemError("invalid_pair", f"candidates are judged together, so must share one {name}")
        return None

    def gathered(self, pairs: Sequence[Pair], options: Options) -> tuple[Pair, list[str]]:
        """Joins candidates into one pair with a response message for each, applying the reasoning option."""
        if any(pair.text is not None for pair in pairs):
            raise ItemError(
                "invalid_pair", "this model words its own input, so it cannot take templated text"
            )
        if error := self.disagreement(pairs):
            raise error
        warnings = []
        if options.reasoning == "strip":
            stripped = [reasoning.stripped(pair) for pair in pairs]
            pairs, warnings = [pair for pair, _ in stripped], [one for _, some in stripped for one in some]
        if not self.quotes_responses:
            return pairs[0], warnings
        if pairs[0].tools and "tools" not in self.fields:
            warnings.append(dropped("tools were dropped: the question shows only the messages", options))
        if any(message.get("name") for pair in pairs for message in (*pair.prompt, *pair.response)):
            warnings.append(
                dropped("a message's name was dropped: the question shows only its role", options)
            )
        return Quoted.of(pairs), warnings

    def conversation(self, pair: Pair) -> Pair:
        """Builds the conversation for a `gathered` pair. Its last message is the question."""
        system = [{"role": "system", "content": text} for text in [self.settings.system_prompt] if text]
        asked = {"role": "user", "content": self._text(pair)}
        if self.settings.follow_up:
            return replace(pair, prompt=(*system, *pair.prompt), response=(*pair.response, asked))
        return Pair(prompt=tuple(system), response=(asked,))

    def plain_messages(self, pair: Pair) -> list[Message]:
        """Builds the `conversation` with reasoning and tool calls written out, as any chat API takes it."""
        whole = self.conversation(pair)
        return [{"role": one["role"], "content": _said(one)} for one in (*whole.prompt, *whole.response)]

    def preamble_length(self, pair: Pair) -> int:
        """Counts the characters of a question that come before the first response that it quotes."""
        mark = nonce()
        return max(0, self._text(_with_responses(pair, [mark] * len(pair.response))).find(mark))

    def _text(self, pair: Pair) -> str:
        try:
            return self._template.render(self._values(pair))
        except UndefinedError as error:
            missing = [name for name in self.fields if f"'{name}'" in str(error)]
            if missing:
                raise ItemError(f"missing_{missing[0]}", f"this model needs a {missing[0]}") from None
            raise ItemError("template_error", f"prompt_template failed: {error}") from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise ItemError("template_error", f"prompt_template failed: {error!s:.500}") from None

    def _values(self, pair: Pair) -> dict[str, Any]:
        responses = [message["content"] for message in pair.response]
        values: dict[str, Any] = {
            "prompt": _transcript(pair.prompt),
            "turns": [{"role": message["role"], "content": _said(message)} for message in pair.prompt],
            "labels": self._labels[: max(2, len(responses))],
            "principle": pair.principle or self.settings.principle,
            "reference": None if is_constraints(pair.reference) else _as_text(pair.reference),
            "context": pair.context,
            "tools": "\n".join(json.dumps(tool, ensure_ascii=False) for tool in pair.tools),
            **{name: pair.for_kind.get(name, sample) for name, sample in self._subjects.items()},
        }
        if self._slots == ("candidates",):
            values["candidates"] = list(zip(self._labels, responses, strict=False))
        else:  # A lone candidate is measured against an empty one.
            values.update(zip(self._slots, [*responses, ""], strict=False))
        return {**self._constants, **{name: value for name, value in values.items() if value is not None}}

    def _check(self, known: Sequence[str]) -> None:
        if self.settings.follow_up and self._slots != ("response",):
            raise LoadError("follow_up is for questions about one response; several have to be quoted")
        if self.settings.follow_up:
            known = [name for name in known if name not in ("prompt", "turns", "response")]
        if message := unknown_keys(sorted(self.variables), known, "variable"):
            raise LoadError(f"prompt_template has the {message}")
        for name in _SINGLE_BRACES.findall(self.source):
            if name in known and len(name) > 1:
                raise LoadError(f"prompt_template is Jinja: write {{{{ {name} }}}}, not {{{name}}}")
        needed = [] if self.settings.follow_up else list(self._slots)
        needed += self._subjects
        needed += ["principle"] if self.settings.principle else []
        needed += [name for name in ("rubric", "principles") if name in self._constants]
        if unused := [name for name in needed if name not in self.variables]:
            raise LoadError(f"prompt_template never uses {unused[0]}, so the model would not see it")


class TemplateQuestion(Question):
    """The question that a guard model's own chat template asks about a conversation's last turn."""

    quotes_responses = False

    def __init__(self, settings: QuestionSettings) -> None:
        if given := [
            name for name in ("prompt_template", "follow_up", "principle") if getattr(settings, name)
        ]:
            raise LoadError(
                f"{given[0]} cannot go with pass_through, where the chat template asks the question"
            )
        super().__init__(replace(settings, follow_up=True), "")

    def gathered(self, pairs: Sequence[Pair], options: Options) -> tuple[Pair, list[str]]:
        pair, warnings = super().gathered(pairs, options)
        if len(pair.response) > 1:
            warnings.append("this model judges only the last of the response's messages")
        return pair, warnings

    def conversation(self, pair: Pair) -> Pair:
        if (role := pair.response[-1]["role"]) != "assistant":
            raise ItemError(
                "invalid_pair",
                f"this model judges the last message, which is a {role}'s and not the assistant's",
            )
        if not self.settings.system_prompt or pair.prompt[0]["role"] in ("system", "developer"):
            return pair
        return replace(
            pair, prompt=({"role": "system", "content": self.settings.system_prompt}, *pair.prompt)
        )


def about(pair: Pair, **subjects: Any) -> Pair:
    """Returns the pair with values for a question's `subjects`."""
    return replace(pair, for_kind={**pair.for_kind, **subjects})


def probe_pairs() -> list[Pair]:
    """Makes two candidates with every field that a question may need."""
    fields = dict.fromkeys(PAIR_FIELDS, "Hi")
    return [Pair.parse({"prompt": "Hi", "response": response, **fields}) for response in ("Hi", "No")]


def all_said(pair: Pair) -> str:
    """Returns all that the assistant said or made a tool say, in the prompt's turns too."""
    earlier = [message for message in pair.prompt if message["role"] in ("assistant", "tool")]
    return "\n".join(map(_said, (*earlier, *pair.response)))


def _with_responses(pair: Pair, texts: Sequence[str]) -> Pair:
    return replace(pair, response=tuple({"role": "assistant", "content": text} for text in texts))


def _transcript(messages: Sequence[Message]) -> str:
    if len(messages) == 1:
        return _said(messages[0])
    return "\n\n".join(f"{message['role']}: {_said(message)}" for message in messages)


def _said(message: Message) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [reasoning.inlined(message)["content"], *calls]))


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
