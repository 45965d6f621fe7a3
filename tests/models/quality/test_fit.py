import json

import pytest
import torch
from safetensors.torch import save_file

from rewardserve.models.checkpoints.fitted_head import FittedHead
from rewardserve.models.errors import LoadError
from rewardserve.models.quality import features
from rewardserve.models.quality.bradley_terry import assign_folds, fit_reward
from rewardserve.models.quality.fit import main
from tests.support.checkpoints import edit_weights, reference_scores, save_classifier, save_language_model


def test_a_planted_reward_is_recovered_and_centred():
    generator = torch.Generator().manual_seed(0)
    offset, scale = torch.tensor([5.0, 0, 0, 0]), torch.tensor([1, 10, 1, 0.1])
    truth = torch.tensor([0, 0.1, -1, 5])
    a, b = (torch.randn(4000, 4, generator=generator) * scale + offset for _ in range(2))
    a_wins = (torch.rand(4000, generator=generator) < torch.sigmoid((a - b) @ truth))[:, None]
    fit = fit_reward(torch.where(a_wins, a, b), torch.where(a_wins, b, a), [str(n // 4) for n in range(4000)])
    assert (fit.weight * scale).tolist() == pytest.approx((truth * scale).tolist(), abs=0.1)
    assert float((torch.cat([a, b]) @ fit.weight).mean()) == pytest.approx(0, abs=1e-4)


def test_noise_is_not_learnt_even_when_each_prompt_repeats_its_pair():
    generator = torch.Generator().manual_seed(0)
    chosen, rejected = (torch.randn(100, 100, generator=generator).repeat(5, 1) for _ in range(2))
    prompts = [str(n) for n in range(100)] * 5
    assert fit_reward(chosen, rejected, prompts).held_out_accuracy < 0.65
    assert assign_folds(prompts, seed=0).view(5, 100).unique(dim=0).shape == (1, 100)


def write_rows(file, numbers):
    rows = [{"prompt": f"is {n} ok", "chosen": f"{n} yes", "rejected": f"{n} no, never"} for n in numbers]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def test_the_command_fits_a_head_that_plain_transformers_can_use(tmp_path, monkeypatch):
    base, output = save_language_model(tmp_path / "base"), tmp_path / "head.safetensors"
    rows = write_rows(tmp_path / "train", range(30))
    tests = write_rows(tmp_path / "test", range(30, 40))
    command = f"{base} {tmp_path}/train -o {output} --test {tmp_path}/test --cache {tmp_path}/cache".split()
    main(command)
    head = FittedHead.read(output)

    backbone = {}
    edit_weights(base, backbone.update)
    del backbone["lm_head.weight"]
    stock = save_classifier(tmp_path / "stock")
    edit_weights(stock, lambda tensors: tensors.update({**backbone, "score.weight": head.weight}))

    def scores(rows):
        pairs = [(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
        return torch.tensor(reference_scores(stock, pairs)).view(-1, 2)

    measured = head.card["evaluation"]
    assert float(scores(rows).mean()) == pytest.approx(0, abs=1e-3)
    assert measured["accuracy"] == pytest.approx(float((scores(tests).diff() < 0).float().mean()))
    assert (measured["pairs"], measured["longer_wins"], measured["accuracy"] > 0.8) == (10, 0, True)

    monkeypatch.delattr(features, "Resources")  # A second fit must run no model.
    main(command)
    assert torch.equal(FittedHead.read(output).weight, head.weight)


def test_bad_data_is_named(tmp_path):
    file = tmp_path / "rows"
    write_rows(file, range(3))
    command = ["unused", str(file), "-o", str(tmp_path / "head")]
    with pytest.raises(SystemExit, match="also in the training data"):
        main([*command, "--test", str(file)])
    with pytest.raises(SystemExit, match="no rows in the subset typo"):
        main([*command, "--subset", "typo"])
    file.write_text('\n{"prompt": "a", "chosen": "b"}')
    with pytest.raises(SystemExit, match="rows:2 needs a string as its rejected"):
        main(command)


def test_a_head_in_a_later_format_is_refused(tmp_path):
    save_file({"score.weight": torch.ones(1, 2)}, tmp_path / "head", {"format_version": "2"})
    with pytest.raises(LoadError, match="head format 2"):
        FittedHead.read(tmp_path / "head")
