"""Tests of user-defined `Term` subclasses in `FinetuneStage` and `PretrainCallback`."""

import pytest
import torch
from lightning_helpers import ToyModule, fit_module, make_clusters, make_mlp
from pytorch_lightning import Trainer
from torch import nn
from torch.nn import functional

from pretrain_lightning import (
    Classification,
    FinetuneSpec,
    FinetuneStage,
    InputError,
    Network,
    PretrainCallback,
    Stack,
    Term,
)
from pretrain_lightning.semisupervised.base import Adversarial

UNLABELLED_INPUTS = make_clusters(192)[0]


class MeanLogit(Term):
    """The squared distance to `target_value` of the mean logit, which cross-entropy ignores."""

    def __init__(self, target_value):
        super().__init__()
        self.register_buffer("target_value", torch.tensor(target_value))

    def loss(self, batch):
        return (batch.network(batch.unlabelled).mean(1) - self.target_value).square().mean()


def train_with_stage(terms, epochs=20):
    network = Network(Stack.dense([8, 32], "relu", "gaussian"), 3)
    settings = FinetuneSpec(lr=0.03, dropout=0)
    stage = FinetuneStage(
        network, Classification(), make_clusters(30), None, settings, terms=terms, batch_size=10
    )
    Trainer(max_epochs=epochs, accelerator="cpu", barebones=True).fit(stage)
    return network


def train_with_callback(terms, epochs=40, **arguments):
    torch.manual_seed(0)
    module = ToyModule(make_mlp(8, 3))
    callback = PretrainCallback(
        "self_training", data=UNLABELLED_INPUTS, terms=terms, epochs=epochs, **arguments
    )
    fit_module(module, make_clusters(30), callback)
    return module.net


parametrize_interfaces = pytest.mark.parametrize(
    "train_network", [train_with_stage, train_with_callback], ids=["stage", "callback"]
)


@parametrize_interfaces
def test_training_minimises_custom_term(train_network):
    network = train_network([MeanLogit(-1.0)])
    assert network(UNLABELLED_INPUTS).mean().item() == pytest.approx(-1.0, abs=0.2)


@parametrize_interfaces
def test_term_receives_documented_batch_and_input_gradient(train_network):
    ramp_values = []

    class BatchAssertionTerm(Adversarial):
        def loss(self, batch):
            output = batch.network(batch.x)
            expected_loss = functional.cross_entropy(output, batch.target)
            (expected_gradient,) = torch.autograd.grad(expected_loss, batch.x)
            torch.testing.assert_close(batch.task.loss(output, batch.target), expected_loss)
            weight = batch.labelled_batches[0].weight
            torch.testing.assert_close(batch.x.grad, weight * expected_gradient)
            torch.testing.assert_close(
                batch.predictions, batch.network(batch.unlabelled).softmax(1).detach()
            )
            assert batch.make_view(batch.unlabelled, strong=True).shape == batch.unlabelled.shape
            ramp_values.append(float(batch.ramp))
            return super().loss(batch)

    train_network([BatchAssertionTerm(0.1)], epochs=5)
    assert ramp_values[-1] == 1


def test_callback_trains_copy_of_term_parameters():
    offsets = []

    class LearnedOffset(Term):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.ones(()))

        def loss(self, batch):
            offsets.append(self.offset.item())
            return self.offset.square()

    term = LearnedOffset()
    train_with_callback([term], epochs=3)
    assert offsets[-1] < term.offset.item() == 1


def test_cache_key_depends_on_term_buffers():
    def train_first_layer(target_value):
        return train_with_callback([MeanLogit(target_value)], epochs=2, dirpath="cache")[1].weight

    assert not torch.equal(train_first_layer(1.0), train_first_layer(-1.0))


def test_callback_rejects_term_that_references_network_layers():
    module = ToyModule(make_mlp(8, 3))
    term = MeanLogit(0.0)
    term.layer = module.net[1]
    with pytest.raises(InputError, match="holds layers of the network"):
        fit_module(module, make_clusters(30), PretrainCallback("self_training", terms=[term]))


def test_callback_warns_about_terms_without_self_training():
    callback = PretrainCallback(["dae"], terms=[MeanLogit(0.0)], epochs=1)
    with pytest.warns(UserWarning, match="terms= has no effect"):
        fit_module(ToyModule(make_mlp(8, 3)), make_clusters(30), callback)


@pytest.mark.parametrize(
    "terms", [MeanLogit(0.0), [MeanLogit]], ids=["term_outside_list", "class_instead_of_instance"]
)
def test_callback_rejects_invalid_terms_argument(terms):
    with pytest.raises(InputError, match="terms="):
        PretrainCallback(terms=terms)


def test_term_trains_multilabel_network_with_two_inputs_and_sparse_gradients():
    class TwoInputNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(10, 8, sparse=True)
            self.layers = make_mlp(8, 2)

        def forward(self, features, tokens):
            return self.layers(features + self.embedding(tokens).mean(1))

    def compute_loss(network, batch):
        return functional.binary_cross_entropy_with_logits(network(*batch[:2]), batch[2])

    input_counts = set()

    class LabelAssertionTerm(Term):
        def loss(self, batch):
            output = batch.network(batch.x)
            expected = functional.binary_cross_entropy_with_logits(output, batch.target.float())
            torch.testing.assert_close(batch.task.loss(output, batch.target), expected)
            input_counts.add(len(batch.make_view(batch.unlabelled)))
            return expected

    features = make_clusters(30)[0]
    module = ToyModule(TwoInputNetwork(), compute_loss)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.0)
    initial_embedding = module.net.embedding.weight.detach().clone()
    samples = features, torch.randint(10, (30, 4)), (features[:, :2] > 0).float()
    fit_module(
        module, samples, PretrainCallback("self_training", terms=[LabelAssertionTerm()], epochs=3)
    )
    assert input_counts == {2}
    assert not torch.equal(module.net.embedding.weight, initial_embedding)
