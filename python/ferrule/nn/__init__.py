"""Neural networks: modules, layers, losses and initialisers, with MLX's names and layouts."""

from ferrule.nn import init as init
from ferrule.nn import losses as losses
from ferrule.nn.layers import *  # noqa: F403
from ferrule.nn.layers import activations as activations
from ferrule.nn.layers import base as base
from ferrule.nn.layers import containers as containers
from ferrule.nn.layers import convolution as convolution
from ferrule.nn.layers import convolution_transpose as convolution_transpose
from ferrule.nn.layers import distributed as distributed
from ferrule.nn.layers import dropout as dropout
from ferrule.nn.layers import embedding as embedding
from ferrule.nn.layers import linear as linear
from ferrule.nn.layers import normalization as normalization
from ferrule.nn.layers import pooling as pooling
from ferrule.nn.layers import positional_encoding as positional_encoding
from ferrule.nn.layers import quantized as quantized
from ferrule.nn.layers import recurrent as recurrent
from ferrule.nn.layers import transformer as transformer
from ferrule.nn.layers import upsample as upsample
from ferrule.nn.utils import average_gradients as average_gradients
from ferrule.nn.utils import value_and_grad as value_and_grad
