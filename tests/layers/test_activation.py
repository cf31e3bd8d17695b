import pytest
import torch

from layers import ConfigError, GeluAndMul, ScaledActivation, SiluAndMul, get_activation
from layers.activation import ACTIVATIONS

X = torch.linspace(-4, 4, 24).view(2, 12)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_transformers(name):
    from transformers.activations import ACT2FN

    torch.testing.assert_close(get_activation(name)(X), ACT2FN[name](X))


def test_gated_activations_multiply_the_halves():
    gate, up = X[:, :6], X[:, 6:]
    torch.testing.assert_close(SiluAndMul()(X), gate * torch.sigmoid(gate) * up)
    torch.testing.assert_close(GeluAndMul()(X), gate * (1 + torch.erf(gate / 2**0.5)) / 2 * up)


def test_scales_are_cut_with_the_input():
    scales = torch.arange(1.0, 13.0)
    layer = ScaledActivation(torch.nn.ReLU(), 12, tp_rank=2, tp_size=3)
    layer.weight_loader(layer.scales, scales)
    torch.testing.assert_close(layer(X[:, 8:]), (X.relu() / scales)[:, 8:])


def test_an_unknown_activation_is_named():
    with pytest.raises(ConfigError, match="xielu"):
        get_activation("xielu")
