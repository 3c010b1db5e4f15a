import torch


def model():
    layer = torch.nn.Linear(1, 1)
    layer.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    return layer


def batches():
    x = torch.tensor([[-1.0], [0.5], [2.0]])
    return [(x, 2 * x - 1)]
