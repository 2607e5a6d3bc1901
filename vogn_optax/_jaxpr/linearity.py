"""Tells a generalised linear model from a network, by how its weights meet its data."""

from typing import Any

from vogn_optax._jaxpr.walk import Tags, propagate

_DATA, _ACTIVATED, _SECOND_LAYER = "data", "activated", "second layer"
_CONTRACTIONS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}
_ACTIVATIONS = {"tanh", "logistic", "max", "min", "erf", "erfc", "exp", "expm1", "sin", "cos"}
_ACTIVATIONS |= {"gt", "ge", "lt", "le"}


def is_linear_model(jaxpr: Any, num_weights: int) -> bool:
    """Whether a loss has one layer. The first `num_weights` inputs are weights, the rest data.

    A link function, a learnt noise and a penalty on the weights may follow that layer.
    """
    count = len(jaxpr.in_avals)
    inputs = [frozenset([i if i < num_weights else _DATA]) for i in range(count)]
    return not any(_SECOND_LAYER in tags for tags in propagate(jaxpr, inputs, _after))


def _after(eqn: Any, inputs: list[Tags]) -> Tags:
    name, joined = eqn.primitive.name, frozenset().union(*inputs)
    if name in _ACTIVATIONS and _DATA in joined and _weights(joined):
        return joined | {_ACTIVATED}
    if name in _CONTRACTIONS or name == "mul":
        sides = (inputs[0], inputs[1], eqn.invars[1]), (inputs[1], inputs[0], eqn.invars[0])
        if any(_is_layer(name, one, other, var.aval.size) for one, other, var in sides):
            return joined | {_SECOND_LAYER}
    return joined


def _is_layer(name: str, features: Tags, other: Tags, size: int) -> bool:
    """Whether `features` come out of one layer, and their product with `other` is another."""
    if _DATA not in features or not _weights(features):
        return False
    if _DATA in other:
        return bool(_weights(other)) and not _weights(other) & _weights(features)
    if name in _CONTRACTIONS:
        return bool(_weights(other)) or _ACTIVATED in features
    return bool(_weights(other)) and _ACTIVATED in features and size > 1


def _weights(tags: Tags) -> Tags:
    return tags - {_DATA, _ACTIVATED, _SECOND_LAYER}
