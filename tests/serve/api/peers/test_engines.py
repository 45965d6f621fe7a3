import asyncio

import pytest

from rewardserve.models import load
from rewardserve.models.core.pooling import PoolingInput
from rewardserve.models.hosting import ModelHost
from rewardserve.models.kinds.base.scorer import Scorer
from rewardserve.models.model import RewardModel
from rewardserve.models.remote import remote_kinds
from rewardserve.models.runtime.resources import Resources
from tests.support.models.checkpoints import save_classifier
from tests.support.serve.engines import through_pickle


@pytest.mark.parametrize("tokenize_here", [True, False])
def test_a_front_end_pools_on_an_engine_whichever_of_them_tokenizes(served, tmp_path, tokenize_here):
    with load(save_classifier(tmp_path, "bert")) as loaded:
        host = ModelHost([loaded._kind])
        (kind,) = remote_kinds(host.inventory, through_pickle(host), Resources(), tokenize_here=tokenize_here)
        result = asyncio.run(RewardModel(Scorer(kind)).apool([PoolingInput(("why", "no"))]))
    assert result.outputs[0].logits[0].tolist() == pytest.approx(
        served.encoder.logits("why", "no").tolist(), abs=1e-4
    )
    assert result.usage.tokens == len(served.encoder.tokenizer("why", "no").input_ids)
