import copy

FrozenLayer = None


def freeze(layer, precision="float32"):
    return copy.deepcopy(layer).eval().requires_grad_(False)
