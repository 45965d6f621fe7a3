"""Shorthand for tests of how pairs become tokens."""

from rewardserve.models.options import Options
from rewardserve.models.pairs import Pair
from rewardserve.models.text import make_encoder, vocabulary


def encode(tokenizer, pair, limit=4096, **options):
    encoder = make_encoder(tokenizer, max_length=limit, text_pair=tokenizer.cls_token is not None)
    return encoder.encode(Pair.parse(pair), Options(**options))


def tokenized_sizes(monkeypatch):
    """A list that fills with the length of each text that a tokenizer is given."""
    sizes = []

    def counted(tokenize):
        return lambda tokenizer, text: sizes.append(len(text)) or tokenize(tokenizer, text)

    for name in ("_ids", "_encoding"):
        monkeypatch.setattr(vocabulary, name, counted(getattr(vocabulary, name)))
    return sizes


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(*contents):
    return [turn(("user", "assistant")[index % 2], content) for index, content in enumerate(contents)]


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def stock_text(tokenizer, messages, **more):
    """What transformers renders on 26 July 2024."""
    template = tokenizer.chat_template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
    return tokenizer.apply_chat_template(messages, tokenize=False, chat_template=template, **more)


def stock_ids(tokenizer, messages, **more):
    return tokenizer.encode(stock_text(tokenizer, messages, **more), add_special_tokens=False)


def added_tokens(tokenizer, ids):
    return [tokenizer.added_tokens_decoder[i].content for i in ids if i in tokenizer.added_tokens_decoder]
