import copy

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from wardsum.errors import WardsumError
from wardsum.learning import imaging, models
from wardsum.learning.training import Data, Round, fit
from wardsum.privacy.graph.run import predict
from wardsum.privacy.graph.trace import trace


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def halves(count, shape=(1, 12, 16)):
    """Noisy images that are brighter at the top or at the bottom."""
    y = torch.arange(count) % 2
    slope = torch.linspace(-0.5, 0.5, shape[1])[:, None] * (2 * y - 1).view(-1, 1, 1, 1)
    return Data(slope + torch.rand(count, *shape) - 0.5, y, ("a", "b"), torch.ones(2), None)


def changed_by(action, model):
    before = copy.deepcopy(model.state_dict())
    action()
    return {name for name, now in model.state_dict().items() if not torch.equal(now, before[name])}


@pytest.mark.parametrize("build", [models.CNN, models.PooledLogistic, models.Autoencoder])
def test_it_learns_and_its_graph_agrees(build):
    model, unseen = build((1, 12, 16), 2), halves(20)
    fit(model, halves(128), Round(1, 1))
    logits = model.eval()(unseen.x)
    assert torch.equal(logits.argmax(1), unseen.y)
    traced = predict(trace(model, (1, 12, 16), 2), model.state_dict(), unseen.x)
    torch.testing.assert_close(traced, logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [None, 8])
def test_the_cnn_takes_volumes_each_by_itself_and_its_graph_agrees(size):
    shape = (2, 3, 12, 16)
    model, x = models.CNN(shape, 2, width=4, size=size).eval(), torch.rand(4, *shape)
    torch.testing.assert_close(model(x[1:2]), model(x)[1:2], atol=1e-5, rtol=0)
    traced = predict(trace(model, shape, 2), model.state_dict(), x)
    torch.testing.assert_close(traced, model(x), atol=1e-4, rtol=1e-4)
    moved = model.augment(x[:, :, :1].expand_as(x))
    torch.testing.assert_close(moved[:, :, 0], moved[:, :, 2])


def test_pooled_logistic_sees_64_means():
    model, x = models.PooledLogistic((3, 64, 64), 64), torch.rand(2, 3, 64, 64)
    torch.nn.init.eye_(model.weight)
    means = x.view(2, 3, 8, 8, 8, 8).mean((1, 3, 5)).flatten(1)
    torch.testing.assert_close(model(x), means - means.mean(1, keepdim=True))


@pytest.mark.parametrize("build", [models.Autoencoder, models.VAEForest, models.RDBN])
def test_pretraining_changes_just_what_its_plan_says(build):
    model, x = build((1, 12, 16), 2), halves(8).x
    trainable = [parameter.requires_grad for parameter in model.parameters()]
    assert changed_by(lambda: model.pretrain(0, x[:0]), model) == set()
    assert changed_by(lambda: model.pretrain(0, x), model) == set(model.pretraining_plan()[0])
    assert [parameter.requires_grad for parameter in model.parameters()] == trainable


def test_the_autoencoder_finds_a_short_code_and_then_leaves_its_decoder_alone():
    model, x = models.Autoencoder(100, 2, code=4), torch.randn(1000, 3) @ torch.randn(3, 100)
    model.pretrain(0, x)
    assert (model.decoder(model.encoder(x)) - x).var() < 0.2 * x.var()
    data = Data(x[:9], torch.arange(9) % 2, ("a", "b"), torch.ones(2), None)
    changed = changed_by(lambda: fit(model, data, Round(1, 1)), model)
    assert {name.split(".")[0] for name in changed} == {"encoder", "classifier"}


def test_the_vae_learns_to_rebuild_images():
    model, x = models.VAEForest((1, 28, 28), 2, width=8), halves(512, (1, 4, 4)).x
    x = imaging.stretch(imaging.resize(x, 28))
    for _ in range(3):
        model.pretrain(0, x)
    assert (model.decoder(model.encoder(x).chunk(2, 1)[0]) - x).var() < 0.5 * x.var()


@pytest.mark.parametrize("options", [{}, {"size": 112, "equalise": True, "maps": 2}])
def test_the_vaes_features_are_bounded_and_of_one_image_each(options):
    model, x = models.VAEForest((3, 12, 16), 2, **options), halves(4, (3, 12, 16)).x
    x[0] = 0
    model.pretrain(0, x)
    features = model(x)
    assert features.shape == (4, model.latent)
    assert features.abs().max() <= 1
    torch.testing.assert_close(model(x[1:2]), features[1:2], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("build", "inputs", "options", "cause"),
    [
        (models.CNN, 5, {}, "needs images"),
        (models.CNN, (1, 4, 9), {}, "8 pixels"),
        (models.CNN, (1, 9, 9), {"size": 4}, "8 pixels"),
        (models.PooledLogistic, (1, 4, 9, 9), {}, "holds volumes"),
        (models.PooledLogistic, 5, {}, "needs images"),
        (models.VAEForest, (1, 28, 28), {"size": 30}, "size 30"),
        (models.ResNet50, (2, 28, 28), {}, "2 channels"),
        (models.ResNet50, (1, 28, 28), {"size": 28}, "size 28"),
        (models.ResNet50, (1, 28, 28), {"frozen": 6}, "6 stages"),
    ],
)
def test_unsuitable_inputs_are_refused(build, inputs, options, cause):
    with pytest.raises(WardsumError, match=cause):
        build(inputs, 2, **options)


def test_blur_matches_scipy():
    x = torch.rand(2, 3, 9, 11)
    expected = gaussian_filter(x.numpy(), 1, mode="nearest", radius=2, axes=(2, 3))
    np.testing.assert_allclose(imaging.blur(x, 1), expected, atol=1e-6)


def test_equalising_spreads_uneven_levels_evenly():
    x = torch.tensor([-0.9, -0.8, 0.7, -0.7, -0.6]).view(1, 1, 1, 5)
    assert imaging.equalise(x).flatten().tolist() == [-1, -0.5, 1, 0, 0.5]


def test_augmenting_draws_anew_for_each_image():
    x = torch.rand(1, 1, 6, 9).expand(20, -1, -1, -1)
    assert len(imaging.augment(x).unique(dim=0)) == 20
    mirrored = imaging.augment(x, degrees=0, zoom=0, shift=0, flip=True)
    same, flipped = ((mirrored - one).abs().amax((1, 2, 3)) < 1e-5 for one in (x, x.flip(3)))
    assert same.any() and flipped.any() and (same | flipped).all()
