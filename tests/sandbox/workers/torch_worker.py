from plain_worker import work

__all__ = ["warm_up", "work"]


def warm_up():
    import numpy.random  # noqa: F401
    import torch

    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    torch.optim.Adam(model.parameters()).step()
