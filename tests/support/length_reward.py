"""A Python rule whose score shows what it was given. Workers import it, so it imports nothing."""


def score(response):
    return float("nan") if "~" in response else len(response)
