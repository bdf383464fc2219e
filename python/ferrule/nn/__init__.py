"""Neural networks: modules, layers, losses and initialisers, with MLX's names and layouts."""

from ferrule.nn import init as init
from ferrule.nn import losses as losses
from ferrule.nn.layers import *  # noqa: F403
from ferrule.nn.layers import activations as activations
from ferrule.nn.utils import average_gradients as average_gradients
from ferrule.nn.utils import value_and_grad as value_and_grad
