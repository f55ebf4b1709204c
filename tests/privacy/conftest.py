import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's threads take a hundred times as long over tiny tensors."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
