"""The `folded` backend: a frozen copy of the model with BatchNorm folded, channels-last weights and a given dtype."""

import copy
import logging
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn

from epsbench.runtime import devices
from epsbench.runtime.backends.base import BackendNotApplicableError, LogitsFunction
from epsbench.runtime.backends.stem import optimize_stem_backward
from epsbench.runtime.reference import ReferenceModel, enable_rnn_backward

log = logging.getLogger(__name__)


class FoldedBackend:
    name = "folded"
    bucket_count: int | None = None

    def check_device(self, device: torch.device) -> None:
        pass

    def build_function(self, reference: ReferenceModel, probe: Tensor, dtype: torch.dtype) -> LogitsFunction:
        if devices.is_gpu(probe.device):
            network = build_portable_copy(reference, probe, dtype)
        else:
            network = ConvBnFolded(reference.model, dtype)
            optimize_stem_backward(network)
            if _views_activations(reference, network, probe):
                raise BackendNotApplicableError("the model calls Tensor.view on channels-last tensors")
        return lambda images: reference.compute_logits(network, images)


def build_portable_copy(reference: ReferenceModel, probe: Tensor, dtype: torch.dtype) -> nn.Module:
    """Return a copy of the model in `dtype`, without folding or channels-last weights if the model rules them out."""
    network = ConvBnFolded(reference.model, dtype, requires_tracing=False)
    if _views_activations(reference, network, probe):
        log.info("the model calls Tensor.view on its activations, so its weights stay contiguous")
        return ConvBnFolded(reference.model, dtype, requires_tracing=False, memory_format=torch.contiguous_format)
    return network


def _views_activations(reference: ReferenceModel, network: nn.Module, probe: Tensor) -> bool:
    """Return whether `network` flattens with `Tensor.view`, which fails on channels-last activations."""
    try:
        reference.compute_logits(network, probe)
    except RuntimeError as error:
        if "view size is not compatible" not in str(error):
            raise
        return True
    return False


def find_foldable_pairs(model: nn.Module) -> dict[str, str]:
    """Map the name of each convolution whose only consumer is a BatchNorm layer to that layer's name."""
    try:
        graph = fx.Tracer().trace(model)
    except Exception as error:  # Tracing runs the model's own code on proxies, so it can raise anything.
        raise BackendNotApplicableError(f"the model cannot be traced: {error!r}") from error
    module_calls = [node for node in graph.nodes if node.op == "call_module"]
    call_counts = Counter(node.target for node in module_calls)
    pairs = {}
    for node in module_calls:
        norm, source = model.get_submodule(str(node.target)), node.args[0] if node.args else None
        if (
            type(norm) is nn.BatchNorm2d
            and norm.track_running_stats
            and isinstance(source, fx.Node)
            and source.op == "call_module"
        ):
            is_single_use = len(source.users) == call_counts[source.target] == call_counts[node.target] == 1
            if is_single_use and type(model.get_submodule(str(source.target))) is nn.Conv2d:
                pairs[str(source.target)] = str(node.target)
    return pairs


class ConvBnFolded(nn.Module):
    """A frozen copy of `model` that computes in `dtype`, with BatchNorm layers folded into their convolutions.

    The constructor raises BackendNotApplicableError if `model` cannot be copied. If it cannot be traced, it
    raises too if `requires_tracing`, and otherwise folds nothing.
    """

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype,
        requires_tracing: bool = True,
        memory_format: torch.memory_format = torch.channels_last,
    ) -> None:
        super().__init__()
        self.dtype = dtype
        try:
            self.network = copy.deepcopy(model).eval()
            enable_rnn_backward(self.network)
        except Exception as error:  # The attributes and `train` method of a user's model can raise anything.
            raise BackendNotApplicableError(f"the model cannot be copied: {error!r}") from error
        try:
            pairs = find_foldable_pairs(copy.deepcopy(self.network))  # Tracing can leave proxies in attributes.
        except BackendNotApplicableError as error:
            if requires_tracing:
                raise
            log.info("no BatchNorm layer is folded, because %s", error)
            pairs = {}
        # Each entry is (folded convolution, original convolution, original BatchNorm).
        self._folded_layers: list[tuple[Any, Any, Any]] = []
        for conv_name, norm_name in pairs.items():
            conv = self.network.get_submodule(conv_name)
            assert isinstance(conv, nn.Conv2d)
            conv.bias = nn.Parameter(conv.weight.new_zeros(conv.out_channels))
            self.network.set_submodule(norm_name, nn.Identity())
            self._folded_layers.append((conv, model.get_submodule(conv_name), model.get_submodule(norm_name)))
        self.network.requires_grad_(False)
        for layer in self.network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=memory_format)
            # Autocast would otherwise convert these weights on every call.
            if isinstance(layer, nn.Conv2d) or (isinstance(layer, nn.Linear) and dtype != torch.float16):
                layer.to(dtype)
        original_state = model.state_dict(keep_vars=True)
        self._unfolded_tensors = [
            (tensor, original_state[name])
            for name, tensor in self.network.state_dict(keep_vars=True).items()
            if name.rpartition(".")[0] not in pairs
        ]
        self.refresh_weights()
        linear_layers = [layer for layer in self.network.modules() if type(layer) is nn.Linear]
        if linear_layers and dtype == torch.float16:
            linear_layers[-1].__class__ = _Float32Linear

    @torch.no_grad()
    def refresh_weights(self) -> None:
        """Update the copy's weights in place from the original model's current weights."""
        for destination, source in self._unfolded_tensors:
            destination.copy_(source)
        for folded_conv, conv, norm in self._folded_layers:
            weight, bias = nn.utils.fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            folded_conv.weight.copy_(weight)
            folded_conv.bias.copy_(bias)

    def forward(self, images: Tensor) -> Any:
        return run_autocast(self.network, images, self.dtype)


class _Float32Linear(nn.Linear):
    """Runs the last linear layer outside autocast, so that the logits are not rounded to float16."""

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            return super().forward(inputs.float())


def run_autocast(model: nn.Module, images: Tensor, dtype: torch.dtype) -> Any:
    """Run `model` on `images` under autocast to `dtype`. Return a tensor in float32, and a tuple or dict unchanged.

    `images` keeps its memory format: convolutions with channels-last weights convert it after normalization.
    """
    if dtype == torch.float32:
        return model(images)
    # Autocast's cache of converted weights is incompatible with CUDA graph capture.
    with torch.autocast(images.device.type, dtype, cache_enabled=False):
        output = model(images)
    return output.float() if isinstance(output, Tensor) else output
