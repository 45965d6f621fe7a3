"""Sets up the experts of a mixture-of-experts model, which transformers stacks in one tensor a projection."""

from torch import nn
from transformers import PreTrainedModel


def group_experts(model: PreTrainedModel) -> None:
    """Makes each layer's experts run as grouped matmuls, and its router choose among them in float32."""
    if not _stacked_weights(model):
        return
    model.set_experts_implementation("grouped_mm")
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.float()


def unquantized_experts_note(model: nn.Module, quantization: str) -> str | None:
    """Tells the operator that a quantization, whether set or saved, does not hold for the experts."""
    stacked = [weight for weight in _stacked_weights(model) if weight.dtype.itemsize > 1]
    if quantization == "none" or not stacked:
        return None
    return (
        f"The experts are not held as {quantization}. They are in "
        f"{str(stacked[0].dtype).removeprefix('torch.')} and take "
        f"{sum(weight.nbytes for weight in stacked) / 2**20:,.0f} MiB."
    )


def _stacked_weights(model: nn.Module) -> list[nn.Parameter]:
    weights = model.named_parameters()
    return [weight for name, weight in weights if weight.ndim == 3 and "experts" in name]
