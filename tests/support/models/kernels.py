"""Checks that every set of kernels must pass, against float64 written out from the definitions."""

import numpy as np
import torch

from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.kernels.portable import AttentionSpec, Norm, Rotation
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.prefix.packing import build_pack
from rewardserve.models.engine.runners.attention import HeadShape, TreeAttention
from tests.support.models.decoders import VOCABULARY, group, random_tree

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}
SHAPE = HeadShape(6, 2, 32)
RULES = {
    "causal": AttentionSpec(0.2),
    "window": AttentionSpec(0.2, window=37),
    "capped": AttentionSpec(0.2, window=70, softcap=1.5),
    "sinks": AttentionSpec(0.2, window=37, sinks=torch.tensor([3.0, -2.0, 0.0, 9.0, -torch.inf, 1.0])),
}


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.cpu().double(), expected, atol=tolerance, rtol=tolerance)


def check_attention(kernels, device, dtype, rule, shape=SHAPE, longest_branch=200, batches=None):
    """Two batches, the second leaning on what the first left in the cache."""
    torch.manual_seed(0)
    device = torch.empty(0, device=device).device
    heads = shape.query_heads + 2 * shape.key_heads
    by_token = torch.randn(VOCABULARY, heads, shape.width).to(dtype)
    cache = PrefixCache(4096)
    attention = TreeAttention(shape, [device], {device.type: kernels}, dtype, cache.capacity)
    placed_rule = rule._replace(sinks=None if rule.sinks is None else rule.sinks.to(device))
    first = random_tree(1, 5, longest_branch)
    second = random_tree(2, 5, longest_branch, stems=[sequence.token_ids for sequence in first])
    for sequences in batches or (first, second):
        pack = build_pack(sequences, cache)
        placed = attention.place(pack)
        rows = by_token[pack.token_ids].to(device)
        queries, keys_values = (
            rows[:, : shape.query_heads],
            rows[:, shape.query_heads :].unflatten(1, (2, -1)),
        )
        expected = torch.cat([_attention(by_token[r.token_ids], shape, rule)[r.positions] for r in sequences])
        everywhere = attention.attend(0, queries, keys_values, placed, placed_rule)
        assert_close(everywhere[pack.output_rows][pack.outputs], expected, dtype)
        where_read = attention.attend(
            0, queries[pack.output_rows], keys_values, placed, placed_rule, outputs_only=True
        )
        assert_close(where_read[pack.outputs], expected, dtype)
    assert pack.cached_tokens > 0


def _attention(rows, shape, rule):
    queries, keys, values = rows.double().split([shape.query_heads, shape.key_heads, shape.key_heads], dim=1)
    keys, values = (part.repeat_interleave(shape.group, dim=1) for part in (keys, values))
    logits = torch.einsum("qhd,khd->hqk", queries, keys) * rule.scale
    if rule.softcap:
        logits = rule.softcap * torch.tanh(logits / rule.softcap)
    visible = torch.ones(len(rows), len(rows), dtype=torch.bool).tril()
    if rule.window:
        visible = visible.triu(1 - rule.window)
    weights = logits.masked_fill(~visible, -np.inf).exp()
    sunk = 0 if rule.sinks is None else rule.sinks[: shape.query_heads, None, None].double().exp()
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sunk), values)


def _rms_norm(rows, weight):
    return rows.double() / (rows.double().square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight


def check_row_steps(kernels, device, dtype, width=96):
    torch.manual_seed(0)
    residual, update, weight = torch.randn(5, width), torch.randn(5, width).to(dtype), torch.randn(width)
    summed = residual.to(device, copy=True)
    normed = kernels.add_and_norm(summed, update.to(device), Norm(weight.to(device), 1e-5), dtype)
    assert_close(summed, residual.double() + update, torch.float32)
    assert_close(normed, _rms_norm(residual + update, weight), dtype)

    gates, ups = (torch.randn(5, width) * 4).to(dtype), update
    gates[0, :2] = torch.tensor([-200.0, 200.0])
    gated = kernels.gate(torch.cat([gates, ups], dim=1).to(device), dtype)
    assert_close(gated, gates.double() / (1 + (-gates.double()).exp()) * ups, dtype)

    heads, angles = torch.randn(5, 3 + 2 * 1, width).to(dtype), torch.randn(5, width // 2).repeat(1, 2)
    rotated = heads.to(device, copy=True)
    norms = (Norm(weight.to(device), 1e-5), Norm(-weight.to(device), 1e-5))
    kernels.rotate(rotated, 3, 1, Rotation(angles.cos().to(device), angles.sin().to(device)), norms)
    normed = torch.cat([_rms_norm(heads[:, :3], weight), _rms_norm(heads[:, 3:4], -weight)], dim=1)
    turned = torch.complex(*normed.chunk(2, -1)) * torch.exp(1j * angles[:, None, : width // 2].double())
    assert_close(rotated[:, :4], torch.cat([turned.real, turned.imag], dim=-1), dtype)
    assert torch.equal(rotated[:, 4].cpu(), heads[:, 4])


def long_trees(stem):
    """Two batches: a long run with branches, and then more of both on top of what the cache has kept."""
    first = [*group(stem, 5, 30), *group(20, 2, seed=1)]
    known = first[0].token_ids[:stem]
    branches = [EngineInput([*known, token, *range(30)], [stem + 30]) for token in range(40, 45)]
    run = np.random.default_rng(2).integers(VOCABULARY, size=stem)
    return first, [*branches, EngineInput([*known[: stem - 7], *run], range(stem - 7, 2 * stem - 7))]


def check_long_runs(kernels, candidate, device, dtype, shape, stem=300):
    """Lowers the candidate's thresholds, so that it takes runs that are quick to check."""
    candidate.least_pairs, candidate.fewest_queries = 0, 100
    kernels.long_runs, served, attend = candidate, [], candidate.attend
    candidate.attend = lambda *arguments: served.append(attend(*arguments)) or served[-1]
    check_attention(kernels, device, dtype, RULES["causal"], shape, batches=long_trees(stem))
    assert served[0] is not None
    assert served[2] is not None
    assert kernels.long_runs is candidate


def check_fixed_order_attention(kernels, device, dtype, rule, shape, length=150):
    """One sequence's bits: whole, after a sibling that computes its opening, and from the cache."""
    torch.manual_seed(0)
    device = torch.empty(0, device=device).device
    by_token = torch.randn(VOCABULARY, shape.query_heads + 2 * shape.key_heads, shape.width).to(device, dtype)
    ids = np.random.default_rng(0).integers(1, VOCABULARY, size=length)
    probe, sibling = EngineInput(ids, range(length - 20, length)), EngineInput([*ids[:71], 0], [71])
    seen = []
    for batches in ([[probe]], [[sibling, probe]], [[EngineInput(ids[:-37], [0])], [probe]]):
        cache = PrefixCache(length)
        attention = TreeAttention(shape, [device], {device.type: kernels}, dtype, cache.capacity)
        for sequences in batches:
            pack = build_pack(sequences, cache)
            queries, keys_values = by_token[pack.token_ids].split([shape.query_heads, 2 * shape.key_heads], 1)
            attended = attention.attend(
                0, queries, keys_values.unflatten(1, (2, -1)), attention.place(pack), rule
            )
        seen.append(attended[pack.output_rows][pack.outputs[-20:]])
    assert pack.cached_tokens == length - 37
    assert torch.equal(seen[0], seen[1])
    assert torch.equal(seen[0], seen[2])


def check_matmul(kernels, device, dtype, rows=150):
    """Its values, and that a row's bits depend on neither its place nor the number of rows."""
    torch.manual_seed(0)
    inputs, weight, bias = (torch.randn(size).to(dtype) for size in ((rows, 72), (192, 72), (192,)))
    matmul = kernels.linear(weight.to(device) / 8, bias.to(device))
    together = matmul(inputs.to(device))
    assert_close(together, inputs.double() @ weight.double().T / 8 + bias, dtype)
    for part in (slice(rows - 1, rows), slice(5, 44)):
        assert torch.equal(matmul(inputs[part].to(device)), together[part])


def check_fused_matmuls(fused, device, dtype, rows=150, head_width=32):
    torch.manual_seed(0)
    inputs, weight, bias = (
        torch.randn(size) for size in ((rows, 72), (5 * head_width, 72), (5 * head_width,))
    )
    inputs, weight, bias = inputs.to(dtype), (weight / 8).to(dtype), bias.to(dtype)
    product, placed = (
        inputs.double() @ weight.double().T + bias,
        [each.to(device) for each in (inputs, weight, bias)],
    )
    gates, ups = product.chunk(2, dim=1)
    assert_close(fused.gated(*placed), gates / (1 + (-gates).exp()) * ups, dtype)

    residual, scale = 30 * torch.randn(rows, len(weight)), torch.randn(len(weight))
    summed, second = residual.to(device, copy=True), (torch.randn(48, len(weight)) / 16).to(dtype)
    begun = fused.added(*placed, summed, Norm(scale.to(device), 1e-5))
    torch.testing.assert_close(summed.cpu().double(), residual + product, atol=1e-3, rtol=0)
    gates, ups = (_rms_norm(residual + product, scale) @ second.double().T + bias[:48]).chunk(2, dim=1)
    assert_close(
        fused.gated(begun, second.to(device), placed[2][:48]), gates / (1 + (-gates).exp()) * ups, dtype
    )

    heads, angles = product.view(rows, 5, -1), torch.randn(rows, head_width // 2)
    by = Rotation(*(each.repeat(1, 2).to(device) for each in (angles.cos(), angles.sin())))
    scale = torch.randn(head_width)
    normed = torch.cat([_rms_norm(heads[:, :3], scale), _rms_norm(heads[:, 3:4], -scale)], dim=1)
    norms = (Norm(scale.to(device), 1e-5), Norm(-scale.to(device), 1e-5))
    for given, unturned in ((norms, normed), (None, heads[:, :4])):
        turned = torch.complex(*unturned.chunk(2, -1)) * torch.exp(1j * angles[:, None].double())
        expected = torch.cat([torch.cat([turned.real, turned.imag], dim=-1), heads[:, 4:]], dim=1)
        assert_close(fused.rotated(*placed, 3, 1, by, given), expected, dtype)
