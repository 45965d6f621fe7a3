import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from rewardserve.serve.admission import Admission
from rewardserve.serve.errors import HTTPError
from rewardserve.serve.sizes import IMAGE_TOKENS, divide, estimate


async def fill(stack, admission, tokens):
    """Admits requests of this size until one is refused, and counts them."""
    for count in range(10_000):
        try:
            await stack.enter_async_context(admission.admit(tokens))
        except HTTPError:
            return count


@pytest.mark.parametrize(("first", "second", "counts"), [(10**9, 10, (3, 40)), (10, 10**9, (111, 1))])
def test_neither_huge_nor_small_requests_shut_the_others_out(first, second, counts):
    async def scenario():
        admission = Admission(1600)
        async with AsyncExitStack() as stack:
            assert (await fill(stack, admission, first), await fill(stack, admission, second)) == counts
            assert admission.queued_tokens == first * counts[0] + second * counts[1]

    asyncio.run(scenario())


@pytest.mark.parametrize("bound", [1, 7, 1000])
def test_the_bound_holds_and_all_room_comes_back_whatever_callers_do(bound):
    admission, chance, outcomes = Admission(bound), random.Random(bound), set()
    inside = []

    async def request():
        tokens = int(10 ** chance.uniform(0, 4))
        async with admission.admit(tokens, chance.choice([0, 0.001, 60])):
            inside.append(room := min(tokens, max(1, bound // 4)))
            try:
                assert sum(inside) <= bound
                await asyncio.sleep(chance.random() / 1000)
            finally:
                inside.remove(room)

    async def scenario():
        tasks = [asyncio.create_task(request()) for _ in range(300)]
        for task in chance.sample(tasks, 100):
            await asyncio.sleep(0)
            task.cancel()
        outcomes.update(map(type, await asyncio.gather(*tasks, return_exceptions=True)))

    asyncio.run(scenario())
    assert outcomes == {type(None), HTTPError, asyncio.CancelledError}
    assert (admission.admitted_tokens, admission.queued_tokens) == (0, 0)


def test_those_that_wait_are_served_in_turn():
    admission, served = Admission(1), []

    async def request(number):
        async with admission.admit(1, patience=60):
            served.append(number)
            await asyncio.sleep(0)

    async def scenario():
        await asyncio.gather(*map(request, range(20)))

    asyncio.run(scenario())
    assert served == list(range(20))


def test_an_image_counts_the_same_whatever_its_file_and_metadata_not_at_all():
    def pair(characters):
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * characters}}
        return {"prompt": [{"role": "user", "content": [image]}], "response": "", "metadata": "x" * 10**5}

    assert IMAGE_TOKENS < estimate(pair(4)) == estimate(pair(10**6)) < IMAGE_TOKENS + 50


@pytest.mark.parametrize(
    "make",
    [
        lambda group, at: {"prompt": group, "response": str(at)},
        lambda group, at: {"prompt": str(at), "response": "", "group": group},
        lambda group, at: {"messages": [{"content": group}, {"content": str(at)}]},
        lambda group, at: [group, str(at)],
    ],
)
def test_groups_stay_together_unless_one_is_larger_than_a_piece(make):
    items = [make(group, at) for at, group in enumerate("abcabcdddddd")]
    pieces = divide(items, [1] * 12, most=5)
    assert [(piece.indices, piece.tokens) for piece in pieces] == [
        ([0, 3, 1, 4], 4),
        ([2, 5, 6, 7, 8], 5),
        ([9, 10, 11], 3),
    ]
