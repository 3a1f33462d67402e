"""Formulas that several definitions use."""

import math

import numpy as np

from bitlane.tensor import Array


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-softplus(-x)))


def silu(x: Array) -> Array:
    return np.asarray(x * sigmoid(x))


def softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(x, 0))


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def rms_normalized(x: Array, weight: Array, eps: float) -> Array:
    """Each run of the last axis that is as long as a row of the weight is normalized by itself."""
    groups = x.reshape(len(x), math.prod(x.shape[1:]) // weight.shape[-1], weight.shape[-1])
    return np.reshape(groups / np.sqrt(np.square(groups).mean(-1, keepdims=True) + eps) * weight, x.shape)
