"""Both searches on a real generator: `transformers serve` with SmolLM2, on loopback."""

import os
import socket
import time

import pytest
import torch

from rewardserve.clients.search import OpenAIGenerator, beam_search, sample_best
from rewardserve.models import load
from tests.support.models.checkpoints import reference_scores, save_classifier
from tests.support.models.encoding import turn
from tests.support.models.questions import stock
from tests.support.serve.transformers_server import MODEL, START_SECONDS, transformers_serve

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.environ.get("REWARDSERVE_TEST_PUBLISHED") != "1", reason="needs REWARDSERVE_TEST_PUBLISHED=1"
    ),
]

QUESTION = "List three fruits, one on each line."
SAMPLE = '{"do_sample": true}'


@pytest.fixture
def url(monkeypatch):
    pytest.importorskip("openai", reason="transformers serve needs it")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()
    with transformers_serve(address[1]) as server:
        for _ in range(START_SECONDS):
            with socket.socket() as probe:
                if server.poll() is not None or probe.connect_ex(address) == 0:
                    break
            time.sleep(1)
        yield f"http://127.0.0.1:{address[1]}/v1"


def test_both_searches_read_what_a_real_server_writes(url, tmp_path):
    tokenizer, policy = stock(MODEL)

    def template(prompt):
        return tokenizer.apply_chat_template(
            [turn("user", prompt)], tokenize=False, add_generation_prompt=True
        )

    with (
        load(save_classifier(tmp_path)) as model,
        OpenAIGenerator(
            url, MODEL, temperature=1.5, seed=0, max_tokens=8, generation_config=SAMPLE
        ) as sampling,
        OpenAIGenerator(
            url, MODEL, temperature=0, max_tokens=24, separator="\n", template=template
        ) as greedy,
    ):
        samples = sample_best(model, sampling, QUESTION, n=3).candidates
        best = beam_search(model, greedy, QUESTION, beams=1, samples=1, max_steps=3).best

    assert len(samples) > 1
    assert samples == sorted(samples, key=lambda each: (not each.finished, -each.score))
    expected = reference_scores(tmp_path, [(QUESTION, each.text) for each in (*samples, best)])
    assert [each.score for each in (*samples, best)] == pytest.approx(expected, abs=1e-4)

    ids = tokenizer.encode(template(QUESTION))
    written = policy.generate(torch.tensor([ids]), max_new_tokens=48, do_sample=False)[0, len(ids) :]
    lines = tokenizer.decode(written, skip_special_tokens=True).splitlines()
    assert len(best.steps) > 1
    assert list(best.steps) == lines[:3]
