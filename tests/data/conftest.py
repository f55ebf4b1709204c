import numpy as np
import pandas as pd
import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def ward():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": random.integers(20, 90, 60),
            "sex": random.permutation(["F", "M"] * 30),
            "creatinine": random.uniform(0.5, 2.5, 60).round(3),
            "weight": random.normal(80, 12, 60).round(1),
            "a1c": random.permutation(["None", "Norm", ">7"] * 20),
            "died": random.permutation([0, 1] * 30),
        }
    )
    frame.loc[[5, 17], "weight"] = np.nan
    return frame
