import plain_worker

work = plain_worker.work


def warm_up():
    import numpy.random  # noqa: F401
    import torch

    plain_worker.warm_up()
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    torch.optim.Adam(model.parameters()).step()
