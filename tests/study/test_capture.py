import runpy
import sys
import textwrap
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from pydantic import ValidationError
from torch import nn

import wardsum as ws
from wardsum.errors import WardsumError
from wardsum.study.code.capture import capture
from wardsum.study.code.importing import Program
from wardsum.study.code.source import Code
from wardsum.study.code.spelling import Speller

WIDTH = 7
SECRET = "a token that the code never uses"
HEAD = """
import argparse, collections, dataclasses, enum, functools, logging, os, types, typing
import numpy as np, pydantic, torch
from torch import nn
import wardsum as ws
TOKEN = "never sent"
"""


def block(inputs):
    return nn.Linear(inputs, WIDTH)


class Network(nn.Module):
    def __init__(self, inputs, classes, scale=1):
        super().__init__()
        self.first, self.scale = block(inputs), scale


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs a script beside its other files, and gives its function `f`."""
    monkeypatch.syspath_prepend(tmp_path)

    def run(text, head=HEAD, **files):
        for name, content in {"script": head + textwrap.dedent(text), **files}.items():
            path = tmp_path / f"{name}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(content), encoding="utf-8")
        return runpy.run_path(str(tmp_path / "script.py"))["f"]

    yield run
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__") or vars(module).get("__path__")):
            del sys.modules[name]


def at_a_site(function):
    code = Code.model_validate_json(capture(nn.Linear, function).to_bytes())
    assert "never sent" not in "".join(code.listing.values())
    return getattr(Program(code).main, code.train)(), code


@pytest.mark.parametrize(
    "factory",
    [Network, partial(Network, scale=2), lambda inputs, classes: Network(inputs, classes)],
)
def test_the_source_holds_what_the_model_reaches_and_no_more(factory):
    code = capture(factory, ws.fit)
    model = getattr(Program(code).main, code.model)(3, 2)
    assert model.first.weight.shape == (WIDTH, 3)
    assert model.scale == factory(3, 2).scale
    assert SECRET not in "".join(code.listing.values())


LIVE = {
    "class attribute": """
        class Net(nn.Linear):
            rate, gone = 0.0, 1
        Net.rate = 0.1
        Net.added = [1, 2]
        del Net.gone
        def f(): return Net.rate, Net.added, hasattr(Net, "gone")
    """,
    "replaced method": """
        class A:
            def g(self): return 1
        def other(self, k=2): return k
        A.g = other
        other.__defaults__ = (3,)
        def f(): return A().g()
    """,
    "defaults from a global that then changed": """
        RATE = 1
        def g(rate=RATE, *, other=RATE): return rate, other
        class A:
            RATE = RATE
            def m(self, rate=RATE): return rate
            @classmethod
            def c(cls, rate=RATE): return rate
            @staticmethod
            def s(rate=RATE): return rate
        @dataclasses.dataclass
        class D:
            rate: int = RATE
        RATE = 2
        def f(): return g(), A.RATE, A().m(), A.c(), A.s(), D().rate, RATE
    """,
    "function attribute and mutated global": """
        TABLE = {"a": [1]}
        TABLE["a"].append(float("inf"))
        def f(): return f.scale, TABLE
        f.scale = 3
    """,
    "dataclass": """
        @dataclasses.dataclass(frozen=True, slots=True)
        class Inner:
            sizes: tuple[int, ...] = (1,)
        @dataclasses.dataclass
        class Settings:
            rate: float = 0.05
            inner: Inner = dataclasses.field(default_factory=Inner)
            def __post_init__(self): self.rate *= 2
        S = Settings(inner=Inner((2, 3)))
        S.extra = "x"
        def f(): return S.rate, S.inner.sizes, S.extra, Settings().rate
    """,
    "enums and named tuples": """
        class Kind(enum.Enum):
            A = enum.auto()
            B = enum.auto()
        Colour = enum.IntEnum("Colour", "red green")
        class P(typing.NamedTuple):
            x: int
            kind: Kind = Kind.A
        Q = collections.namedtuple("Q", "a b", defaults=[4])
        V = [P(1, Kind.B), Q(Colour.green)]
        def f(): return V[0].kind is Kind.B, V[1].a + V[1].b, Q(1).b
    """,
    "settings objects": """
        class Config(pydantic.BaseModel):
            rate: float = pydantic.Field(0.1, gt=0)
            names: list[str] = []
        class Plain:
            def __init__(self, text): self.n = len(text)
        C, P = Config(names=["a"]), Plain("abc")
        C.rate = 0.3
        N = types.SimpleNamespace(act=nn.ReLU, device=torch.device("cpu"), **{"lambda": 1})
        A = argparse.Namespace(epochs=3)
        LOG = logging.getLogger("study")
        Size = int | tuple[int, ...]
        def f(size: Size = 1): return C.rate, C.names, P.n, vars(N), A.epochs, LOG.name
    """,
    "numbers": """
        A, B = np.float32(0.1), np.arange(6, dtype="uint8").reshape(2, 3)
        T = torch.randn(40, 3).bfloat16()
        LOSS = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]), label_smoothing=0.1)
        class Net:
            projection = torch.randn(3)
        def f():
            loss = LOSS(T[:2, :2].float(), torch.tensor([0, 1]))
            return repr((A, B, T.tolist(), T.dtype, loss, Net.projection))
    """,
    "registry": """
        MODELS = {}
        def register(kind):
            MODELS[kind.__name__] = kind
            return kind
        @register
        class Base:
            def child(self): return Child.size
        @register
        class Child(Base):
            size = 2
        def f(): return sorted(MODELS), MODELS["Base"]().child()
    """,
    "decorators": """
        def doubled(function):
            def wrapper(): return 2 * function()
            return wrapper
        @doubled
        def g(): return 1
        def h(): return 5
        h = doubled(h)
        @torch.no_grad()
        def quiet(): return torch.is_grad_enabled()
        @functools.cache
        def cached(): return 4
        def f(): return g(), h(), quiet(), cached()
    """,
    "lambdas, closures and strings": '''
        OPS = {"a": lambda x: x + 1, "b": lambda x: x * 5}
        def make(rate):
            def f():
                return OPS["a"](rate), OPS["b"](rate), """one
                two"""
            return f
        f = make(2)
    ''',
    "dict with attributes": """
        class Config(dict):
            __getattr__ = dict.__getitem__
        CONFIG = Config(act=torch.Tensor.relu, rate=1)
        CONFIG["rate"] = 2
        def f(): return CONFIG.rate, CONFIG.act
    """,
    "class without methods": """
        class Net(ws.models.MLP):
            learning_rate = 0.1
        Net.epochs = 3
        def f(): return Net.learning_rate, Net.epochs
    """,
    "callable object": """
        class Trainer:
            def __init__(self, rate): self.rate = rate
            def run(self): return self.rate
        f = Trainer(3).run
    """,
}


@pytest.mark.parametrize("case", LIVE)
def test_a_site_sees_the_values_that_this_process_holds(script, case):
    function = script(LIVE[case])
    assert at_a_site(function)[0] == function()


def test_lazy_annotations_stay_lazy(script):
    text = """
        from pydantic import BaseModel
        from typing import Literal
        class Config(BaseModel):
            kind: Literal["a"] = "a"
        def f(x: OnlyForTypeCheckers = None): return Config().kind
    """
    assert at_a_site(script(text, head="from __future__ import annotations\n"))[0] == "a"


def test_several_files_travel_as_files_with_only_what_is_reached(script):
    function = script(
        """
        import helpers, nets.blocks
        from nets import Net
        from config import SETTINGS
        def own(): return 7
        helpers.RATE, helpers.HOOK, Net.depth = 0.5, own, 9
        def f():
            from late import größe
            shared = SETTINGS is helpers.settings()
            return helpers.rate(), nets.blocks.width(), Net().size(), Net.depth, größe(), shared
        """,
        config="SETTINGS = {'a': 1}\nKEY = 'never sent'",
        helpers="""
            from config import SETTINGS
            RATE, HOOK, KEY = 0.1, None, "never sent"
            def rate(): return RATE, HOOK()
            def settings(): return SETTINGS
        """,
        late="def größe(): return 3\ndef unused(): return 'never sent'",
        **{
            "nets/__init__": "from .model import Net",
            "nets/blocks": "def width(): return 4",
            "nets/model": """
                class Net:
                    def size(self):
                        from . import blocks
                        return blocks.width() + 1
            """,
        },
    )
    result, code = at_a_site(function)
    assert result == function() == ((0.5, 7), 4, 5, 9, 3, True)
    packaged = {f"nets/{name}.py" for name in ("__init__", "blocks", "model")}
    assert set(code.files) == {"config.py", "helpers.py", "late.py", *packaged}
    assert "def rate()" in code.files["helpers.py"] and "def rate()" not in code.source
    assert not {"helpers", "late", "nets"} & set(code.imports)

    edited = code.model_copy(update={"files": code.files | {"late.py": "def größe(): return 8"}})
    assert Program(edited).main.f()[4] == 8
    assert sys.modules["late"].größe() == 3


def test_every_problem_is_listed_at_once(script, monkeypatch):
    monkeypatch.setenv("STUDY_RATE", "1")
    monkeypatch.setattr(ws.models.MLP, "learning_rate", 0.5)
    function = script(
        """
        RNG, BIG, LAYER = np.random.default_rng(), torch.zeros(5000), nn.Linear(2, 2)
        def counter():
            n = 0
            def count():
                nonlocal n
                n += 1
            return count
        count = counter()
        def f(): return RNG, BIG, LAYER, missing, count, ws.models.MLP, os.getenv("STUDY_RATE")
        """
    )
    with pytest.raises(WardsumError) as refusal:
        capture(nn.Linear, function)
    words = "RNG", "5,000", "LAYER", "'missing'", "round.state", "MLP.learning_rate", "$STUDY_RATE"
    assert [word for word in words if word not in str(refusal.value)] == []


@pytest.mark.parametrize(
    "text",
    [
        """
        K = 2
        def times(k):
            return lambda function: functools.wraps(function)(lambda: k * function())
        @times(K)
        def f(): return 1
        K = 3
        """,
        """
        K = 2
        class Config(pydantic.BaseModel):
            k: int = K
        K = 3
        def f(): return Config().k
        """,
    ],
)
def test_a_value_that_cannot_be_set_afterwards_is_refused(script, text):
    with pytest.raises(WardsumError, match=r"k> holds something other"):
        capture(nn.Linear, script(text))


def test_a_file_edited_since_it_ran_is_refused(script, tmp_path):
    function = script("from edited import f", edited="def f(): return 1 + WIDTH\nWIDTH = 1")
    (tmp_path / "edited.py").write_text("def f(): return 10 + WIDTH\nWIDTH = 1")
    with pytest.raises(WardsumError, match="has changed since"):
        capture(nn.Linear, function)


@pytest.mark.slow
def test_notebook_cells_give_their_latest_definitions(monkeypatch, tmp_path):
    from IPython.core.interactiveshell import InteractiveShell

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell()
    for cell in [
        "from dataclasses import dataclass\nTOKEN = 'never sent'",
        "@dataclass\nclass Settings:\n    old: int = 1",
        "@dataclass\nclass Settings:\n    rate: int = 2",
        "import math\ndef f():\n    return math.floor(Settings().rate)",
    ]:
        shell.run_cell(cell, store_history=True).raise_error()
    result, code = at_a_site(shell.user_ns["f"])
    assert result == 2 and "old" not in code.source and not code.files


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text() | st.binary(),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
        max_leaves=12,
    ),
    arrays.arrays(st.sampled_from(["f2", "f4", "f8", "i8", "?"]), arrays.array_shapes(min_side=0)),
)
def test_a_spelled_value_evaluates_to_itself(value, array):
    spell, names = Speller(lambda module: module.__name__), {"numpy": np, "torch": torch}
    assert repr(eval(spell(value))) == repr(value)
    np.testing.assert_array_equal(eval(spell(array), names), array, strict=True)
    np.testing.assert_array_equal(
        eval(spell(torch.tensor(array)), names).numpy(), array, strict=True
    )


@pytest.mark.parametrize(
    "path", ["../a.py", "/a.py", "a.txt", "a b.py", "a.py\n", "a/../b.py", "字" * 90 + ".py"]
)
def test_a_file_is_named_as_a_module(path):
    with pytest.raises(ValidationError):
        Code(source="", model="m", train="t", files={path: ""})


def test_released_code_still_runs():
    released = '{"source": "def m(i, c): return i + c", "model": "m", "train": "m"}'
    assert Program(Code.model_validate_json(released)).main.m(1, 2) == 3


def test_a_training_function_needs_its_three_arguments():
    with pytest.raises(WardsumError, match="model, data, round"):
        ws.training_function(lambda model: None)
