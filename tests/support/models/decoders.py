"""Tiny seeded decoders, and what plain transformers makes of them."""

import asyncio
import copy

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.inputs import Adapter, EngineInput
from rewardserve.models.engine.local_backbone import LocalBackbone

VOCABULARY = 128
WINDOW = 24
MAX_LENGTH = 2048
_ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "layer_types": _ALTERNATING}
_LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}


def _rope(**parameters):
    return {"rope_parameters": {"rope_theta": 1e4, "original_max_position_embeddings": 64, **parameters}}


_WINDOWED = {"sliding_window": WINDOW, "layer_types": _ALTERNATING}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "sliding_window": WINDOW,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_GEMMA4_EXPERTS = _GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
_MINISTRAL3 = {"sliding_window": WINDOW} | _rope(rope_type="yarn", factor=32.0, llama_4_scaling_beta=0.3)
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def multimodal(text_type, text, **outer):
    """The config of a model with a vision tower. One of the vocabulary's ids stands for an image."""
    return {"text_config": {"model_type": text_type, **text}, "vision_config": _TOWER, **outer}


# name: (model type, the backend that it should take, config)
VARIANTS = {
    "llama": ("llama", "fused", {}),
    "llama3": ("llama", "fused", _rope(**_LLAMA3_ROPE)),
    "llama-biased": ("llama", "fused", {"attention_bias": True, "mlp_bias": True}),
    "llama-gelu": ("llama", "packed", {"hidden_act": "gelu"}),
    "mistral": ("mistral", "fused", {"sliding_window": WINDOW, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", "fused", _QWEN_WINDOW | _rope(rope_type="yarn", factor=32.0)),
    "qwen3": ("qwen3", "fused", _QWEN_WINDOW | {"head_dim": 48}),
    "gemma": ("gemma", "packed", {"num_key_value_heads": 6}),
    "gemma2": ("gemma2", "packed", {"sliding_window": WINDOW, "attn_logit_softcapping": 0.5}),
    "gemma3": ("gemma3_text", "packed", _WINDOWED),
    "gemma3-multimodal": ("gemma3", "packed", multimodal("gemma3_text", _WINDOWED, image_token_index=9)),
    "gemma4": ("gemma4_text", "packed", _GEMMA4),
    "gemma4-experts": ("gemma4_text", "packed", _GEMMA4_EXPERTS),
    "gemma4-multimodal": (
        "gemma4",
        "packed",
        multimodal("gemma4_text", _GEMMA4 | {"use_bidirectional_attention": "vision"}, image_token_id=9),
    ),
    "glm": ("glm", "packed", {}),
    "glm4": ("glm4", "packed", {}),
    "glm4-moe": ("glm4_moe", "packed", _EXPERTS | {"n_routed_experts": 4, "use_qk_norm": True}),
    "gpt-oss": ("gpt_oss", "packed", _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "ministral": ("ministral", "packed", _WINDOWED),
    "ministral3": ("ministral3", "packed", _MINISTRAL3),
    "ministral3-multimodal": ("mistral3", "packed", multimodal("ministral3", _MINISTRAL3)),
    "mixtral": ("mixtral", "packed", {"sliding_window": WINDOW, "num_local_experts": 4}),
    "olmo2": ("olmo2", "packed", {}),
    "olmo3": ("olmo3", "packed", _WINDOWED),
    "phi3": ("phi3", "packed", {"sliding_window": WINDOW, "partial_rotary_factor": 0.75}),
    "qwen3-moe": (
        "qwen3_moe",
        "packed",
        _EXPERTS | {"num_experts": 4, "use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "smollm3": ("smollm3", "packed", _QWEN_WINDOW | {"no_rope_layers": [1, 0, 1]}),
}

_DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_DELTA_EXPERTS = _DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 192}
_MAMBA2 = {"num_heads": 12, "n_groups": 2, "state_size": 8, "chunk_size": 16}

# name: (model type, config), of models that should take the forked backend
FORKING = {
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_EXPERTS),
    "qwen3.5-moe-multimodal": (
        "qwen3_5_moe",
        multimodal("qwen3_5_moe_text", _DELTA_EXPERTS, vision_config=_QWEN_TOWER),
    ),
    "qwen3-next": ("qwen3_next", _DELTA_EXPERTS),
    "mamba2": ("mamba2", _MAMBA2),
    "bamba": (
        "bamba",
        {"attn_layer_indices": [1], "mamba_n_heads": 12, "mamba_d_state": 8, "mamba_chunk_size": 16},
    ),
    "rwkv": ("rwkv", {}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}),
    "gpt2": ("gpt2", {}),
    "bloom": ("bloom", {}),
    "stablelm": ("stablelm", {}),
    "window-in-mask": ("smollm3", _WINDOWED | {"use_sliding_window": False}),
    "window-unused": ("stablelm", {"sliding_window": 100}),
    "phimoe": ("phimoe", {"sliding_window": WINDOW, "num_local_experts": 4}),
}


def long_rope(threshold, **more):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    rope = _rope(rope_type="longrope", original_max_position_embeddings=threshold, **factors, **more)
    return rope | {"original_max_position_embeddings": threshold}


def tiny_config(model_type, **overrides):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 192,
        "intermediate_size": 256,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": MAX_LENGTH,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "initializer_range": 0.06,
    }
    if "text_config" in overrides:
        sizes, overrides = {}, overrides | {"text_config": sizes | overrides["text_config"]}
    return AutoConfig.for_model(model_type, **copy.deepcopy(sizes | overrides))


def tiny_decoder(model_type, **overrides):
    torch.manual_seed(0)
    plainest = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModel.from_config(tiny_config(model_type, **overrides), **plainest)
    model.eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():  # these start out as values that hide a missing step
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def variant(name):
    model_type, *_, overrides = (VARIANTS | FORKING)[name]
    return tiny_decoder(model_type, **overrides)


def backbone_of(model, device="cpu", dtype="float32", **settings):
    def load_copy(dtype, device_map, **_):
        loaded = copy.deepcopy(model).to(device_map[""])
        for parameter in loaded.parameters():  # as from_pretrained does, leave the rotary buffers alone
            parameter.data = parameter.data.to(dtype)
        return loaded

    settings = EngineSettings(device=device, dtype=dtype, **({"prefix_cache_mb": 4} | settings))
    return LocalBackbone(load_copy, model.config, settings, max_length=MAX_LENGTH)


def run_on(backbone, sequences):
    return asyncio.run(backbone.run(sequences))


@torch.inference_mode()
def plain_states(model, sequences):
    """Each sequence alone, through transformers."""
    rows = []
    for one in sequences:
        ids = torch.tensor(one.token_ids, dtype=torch.long, device=model.device)
        rows.append(
            model(ids[None], use_cache=False).last_hidden_state[0].float().cpu().numpy()[one.positions]
        )
    return np.concatenate(rows)


def assert_matches_plain(backbone, model, sequences):
    result = run_on(backbone, sequences)
    expected = plain_states(model, sequences)
    np.testing.assert_allclose(np.concatenate(result.outputs), expected, atol=1e-4, rtol=0)
    return result


def with_random_adapter(model, seed):
    """An adapter for some of the model's layers, and a copy of the model with it merged in."""
    torch.manual_seed(seed)
    merged, layers = copy.deepcopy(model), {}
    for name, layer in merged.named_modules():
        if name.endswith(("q_proj", "v_proj", "up_proj", "down_proj")):
            down, up = 0.1 * torch.randn(4, layer.in_features), 0.1 * torch.randn(layer.out_features, 4)
            layer.weight += up @ down
            layers[name] = (down, up)
    return Adapter(layers), merged


def random_tree(seed, count=8, longest_branch=90, stems=()):
    """Inputs that branch off one another anywhere, repeat and contain one another, and are read anywhere."""
    random = np.random.default_rng(seed)
    sequences = list(stems)
    for _ in range(count):
        parent = sequences[random.integers(len(sequences))] if sequences else []
        stem = parent[: random.choice([0, len(parent), *random.integers(len(parent) + 1, size=3)])]
        fresh = random.integers(1, longest_branch) if not len(stem) or random.random() < 0.8 else 0
        sequences.append(np.append(stem, random.integers(VOCABULARY, size=fresh)).astype(np.int32))
    return [EngineInput(ids, _some_positions(len(ids), random)) for ids in sequences[len(stems) :]]


def _some_positions(length, random):
    style = random.integers(4)
    if style == 0:
        return random.integers(length, size=3)
    return np.arange(random.integers(length), length) if style == 1 else [length - 1]


def group(prompt_tokens, responses, response_tokens=10, seed=0):
    """One prompt with several responses, which differ from their first token."""
    random = np.random.default_rng(seed)
    prompt = random.integers(VOCABULARY, size=prompt_tokens)
    tails = [[index, *random.integers(VOCABULARY, size=response_tokens - 1)] for index in range(responses)]
    last = prompt_tokens + response_tokens - 1
    return [EngineInput([*prompt, *tail], [last], reusable=prompt_tokens) for tail in tails]
