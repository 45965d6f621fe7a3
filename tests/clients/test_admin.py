import pickle

import httpx
import pytest

from rewardserve.clients import APIError, ClientError, RewardClient
from rewardserve.clients._internal.pins import Pins


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("REWARDSERVE_ADMIN_KEY", raising=False)


def test_every_server_gets_the_call_with_the_admin_key_even_if_one_refuses(monkeypatch):
    seen = []

    def answer(request):
        seen.append((request.url.host, request.url.path, request.headers["authorization"]))
        if request.url.host == "a" and request.url.path == "/admin/wake":
            error = {"code": "wake_failed", "message": "no room", "retryable": False, "items": []}
            return httpx.Response(409, json={"error": error})
        return httpx.Response(200, json={"asleep": True, "gpu_bytes": 0})

    monkeypatch.setenv("REWARDSERVE_ADMIN_KEY", "secret")
    http = httpx.Client(transport=httpx.MockTransport(answer))
    client = RewardClient(["http://a", "http://b"], api_key="ordinary", http_client=http)
    assert client.sleep().asleep
    with pytest.raises(APIError, match="no room"):
        client.wake()
    assert sorted(seen) == [
        (host, f"/admin/{call}", "Bearer secret") for host in "ab" for call in ("sleep", "wake")
    ]
    assert b"secret" not in pickle.dumps(RewardClient())


def test_without_an_admin_key_nothing_is_sent():
    http = httpx.Client(transport=httpx.MockTransport(lambda request: pytest.fail("it was sent")))
    with pytest.raises(ClientError, match="REWARDSERVE_ADMIN_KEY"):
        RewardClient(api_key="ordinary", http_client=http).reload()


def test_following_a_reload_keeps_the_policy_tokenizers_part_of_a_pin():
    pins = Pins(allow_change=False)
    pins.check({}, "rm", "old.policy")
    pins.follow({"rm": "new"})
    pins.check({}, "rm", "new.policy")
    with pytest.raises(APIError):
        pins.check({}, "rm", "third.policy")
