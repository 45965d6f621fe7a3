"""The table of architectures that run on a prefix tree. Any other causal model forks its state."""

from typing import Any, Literal

from rewardserve.models.engine.saved_format import saved_format

TreeBackend = Literal["fused", "packed"]

# Some architectures keep their attention window only in the mask, and go wrong only on inputs longer than
# the start-up check's. List one here only with a test on inputs longer than its window.
TREE_BACKENDS: dict[str, TreeBackend] = {
    "gemma": "packed",
    "gemma2": "packed",
    "gemma3": "packed",
    "gemma3_text": "packed",
    "gemma4": "packed",
    "gemma4_text": "packed",
    "glm": "packed",
    "glm4": "packed",
    "glm4_moe": "packed",
    "gpt_oss": "packed",
    "llama": "fused",
    "ministral": "packed",
    "ministral3": "packed",
    "mistral": "fused",
    "mistral3": "packed",
    "mixtral": "packed",
    "olmo2": "packed",
    "olmo3": "packed",
    "phi3": "packed",
    "qwen2": "fused",
    "qwen3": "fused",
    "qwen3_moe": "packed",
    "smollm3": "packed",
}
"""The fastest backend for each `model_type`. A multimodal model needs a row, and so does its text model."""

_FIXED_ROPE = {"default", "linear", "llama3", "proportional", "yarn"}


def tree_backend_of(config: Any) -> TreeBackend | None:
    """Names the tree backend that is known to be right for a causal model, if there is one."""
    text = config.get_text_config()
    if not TREE_BACKENDS.keys() >= {config.model_type, text.model_type} or _window_is_only_in_mask(text):
        return None
    if TREE_BACKENDS[config.model_type] == "fused" and text.hidden_act == "silu":
        return "fused" if _rope_types(text) <= _FIXED_ROPE else "packed"
    return "packed"


def obstacle_to_sharing(config: Any) -> str | None:
    """Says why the engine can share no prefix, if so. A caller that shares must also mind longrope."""
    text = config.get_text_config()
    if (saved := saved_format(config)) and saved.layout == "foreign":
        return f"only the library for {saved.name} can run its layers"
    if looks_both_ways(text):
        return "its attention looks both ways"
    # Dynamic positions change only past the model's limit, and no longer input is accepted.
    handled = _FIXED_ROPE | {"dynamic"} | ({"longrope"} if longrope_threshold(config) else set())
    if unknown := _rope_types(text) - handled:
        return f"{min(unknown)} positions may depend on an input's whole length"
    return None


def longrope_threshold(config: Any) -> int | None:
    """Returns the length past which an input gets other positions throughout, if the model has longrope."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else None


def looks_both_ways(text_config: Any) -> bool:
    """Tests a decoder's config for attention to later text. Gemma 4's `vision` applies only to images."""
    bidirectional = getattr(text_config, "use_bidirectional_attention", None)
    return bidirectional not in (None, False, "vision") or not getattr(text_config, "is_causal", True)


def _rope_types(text_config: Any) -> set[str]:
    rope = getattr(text_config, "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    return {each.get("rope_type", "default") for each in (rope, *by_layer_type)}


def _window_is_only_in_mask(text_config: Any) -> bool:
    """Tests for a config whose sliding layers are switched off, which SmolLM3's mask does not heed."""
    sliding = "sliding_attention" in (getattr(text_config, "layer_types", None) or ())
    return sliding and not getattr(text_config, "use_sliding_window", True)
