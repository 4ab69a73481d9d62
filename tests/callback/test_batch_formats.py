"""Batch structures, loaders and losses that the callback supports."""

from collections import UserDict
from types import MappingProxyType

import pandas as pd
import pytest
import torch
from lightning_helpers import ToyModule, compute_error_rate, fit_module, make_clusters, make_mlp
from torch import nn
from torch.nn import functional
from torch.utils import data

from pretrain_lightning import InputError, PretrainCallback

pytestmark = pytest.mark.usefixtures("keep_unevaluated_stages")

X, Y = make_clusters(48)


class TwoInputNetwork(nn.Module):
    """Network that fails if its inputs, with means of about 0 and 100, are swapped."""

    def __init__(self):
        super().__init__()
        self.centred_layer = nn.Linear(8, 8)
        self.shifted_layer = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, batch):
        assert batch["centred"].mean() < 50 < batch["shifted"].mean()
        hidden = self.centred_layer(batch["centred"]) + self.shifted_layer(batch["shifted"] - 100)
        return self.head(functional.gelu(hidden))


def fit_two_input_network(callback):
    def compute_loss(net, batch):
        return functional.cross_entropy(net(batch), batch["y"])

    loader = data.DataLoader([UserDict(y=Y[:30], centred=X[:30], shifted=X[:30] + 100)], None)
    fit_module(ToyModule(TwoInputNetwork(), compute_loss), loader, callback)


@pytest.mark.parametrize(
    "unlabelled_data",
    [
        {"shifted": X + 100, "centred": X.numpy()},
        data.DataLoader(
            [MappingProxyType({"shifted": X + 100, "centred": X})],
            None,
            collate_fn=lambda batch: batch,
        ),
        (X, X + 100),
    ],
    ids=["mapping of arrays", "loader of mappings", "tuple"],
)
def test_unlabelled_inputs_are_matched_by_key_or_position(unlabelled_data):
    callback = PretrainCallback(data=unlabelled_data, epochs=1)
    fit_two_input_network(callback)
    assert callback.history


def test_data_with_missing_key_is_rejected():
    with pytest.raises(InputError, match=r"has 'shifted' of shape .* It has other"):
        fit_two_input_network(PretrainCallback(data={"centred": X, "other": X}))


def test_data_with_incompatible_shape_is_rejected():
    with pytest.raises(InputError, match=r"are \(7,\) of floats. The fit's batches have \(8,\)"):
        fit_module(ToyModule(make_mlp(8, 3)), (X, Y), PretrainCallback(data=X[:, :7]))


def test_data_frame_as_data_is_rejected():
    with pytest.raises(InputError, match="A data frame is not"):
        fit_module(ToyModule(make_mlp(8, 3)), (X, Y), PretrainCallback(data=pd.DataFrame(X)))


def test_training_step_with_dataloader_iter_is_pretrained():
    class DataloaderIterModule(ToyModule):
        def training_step(self, dataloader_iter):
            return self.loss(self.net, next(dataloader_iter)[0])

    module = DataloaderIterModule(make_mlp(8, 3))
    fit_module(module, (X[:30], Y[:30]), PretrainCallback(epochs=1))
    assert compute_error_rate(module.net, X, Y) < 0.1


class GraphNetwork(nn.Module):
    def __init__(self, inspect_inputs):
        super().__init__()
        self.node_layer = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)
        self.inspect_inputs = inspect_inputs

    def forward(self, x, edges, edge_weights):
        self.inspect_inputs(edges, edge_weights)
        x = self.node_layer(x)
        return self.head(x.index_add(0, edges[1], x[edges[0]] * edge_weights[:, None]).relu())


def test_graph_edges_and_edge_weights_are_not_modified():
    edges = torch.randint(48, (2, 48))
    edge_weights = torch.rand(48)
    equality_results = []

    def compare_inputs(actual_edges, actual_weights):
        is_equal = torch.equal(actual_edges, edges) and torch.equal(actual_weights, edge_weights)
        equality_results.append(is_equal)

    loader = data.DataLoader([(X, edges, edge_weights, Y)], None)
    callback = PretrainCallback(epochs=2)
    fit_module(ToyModule(GraphNetwork(compare_inputs)), loader, callback)
    assert len(callback.history) == 2
    assert equality_results.count(False) == 1  # The batch-independence check selects a subset.


class PackedSequenceNetwork(nn.Module):
    def __init__(self, inspect_inputs):
        super().__init__()
        self.token_embedding = nn.Embedding(30, 8)
        self.gru = nn.GRU(8, 8)
        self.head = nn.Linear(8, 3)
        self.type_embedding = nn.Embedding(2, 8)
        self.inspect_inputs = inspect_inputs

    def forward(self, tokens, type_ids, mask, lengths):
        self.inspect_inputs(type_ids, mask, lengths)
        x = (self.token_embedding(tokens) + self.type_embedding(type_ids)) * mask[..., None]
        _, final_states = self.gru(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))
        return self.head(final_states[0])


def test_lengths_masks_and_constant_ids_remain_aligned_with_samples():
    def assert_consistent_inputs(type_ids, mask, lengths):
        assert not type_ids.any()
        assert torch.equal(mask, (torch.arange(10) < lengths[:, None]).float())

    lengths = torch.randint(3, 11, (30,))
    tokens = torch.randint(10, (30, 10)) + 10 * Y[:30, None]
    mask = torch.arange(10) < lengths[:, None]
    tensors = (tokens, torch.zeros_like(tokens), mask.float(), lengths, Y[:30])
    module = ToyModule(PackedSequenceNetwork(assert_consistent_inputs))
    callback = PretrainCallback(epochs=15)
    fit_module(module, tensors, callback)
    assert callback.history
    assert compute_error_rate(module.net, *tensors) < 0.2


class RestrictedDataset(data.Dataset):
    """Dataset that fails if it is read before initialisation, or at an index of 30 or more."""

    is_initialised = False

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        assert self.is_initialised and index < 30
        return X[index], Y[index]


class PrefixSampler(data.RandomSampler):
    def __iter__(self):
        return iter(torch.randperm(30).tolist())


@pytest.mark.parametrize(
    "batch_limit", [None, 3], ids=["sampler and worker_init_fn", "limit_train_batches"]
)
def test_loader_settings_and_batch_size_are_preserved(batch_limit):
    def initialise_worker(_):
        data.get_worker_info().dataset.is_initialised = True

    def compute_fixed_batch_size_loss(net, batch):
        return functional.cross_entropy(net(batch[0].view(8, 8)), batch[1])

    dataset = RestrictedDataset()
    if batch_limit:
        dataset.is_initialised = True
        loader = data.DataLoader(dataset, 8, drop_last=True)
    else:
        loader = data.DataLoader(
            dataset,
            8,
            sampler=PrefixSampler(dataset),
            drop_last=True,
            num_workers=1,
            worker_init_fn=initialise_worker,
            prefetch_factor=1,
            multiprocessing_context="fork",  # Other start methods pickle, and import torch again.
        )
    callback = PretrainCallback(["dae"], epochs=1)
    module = ToyModule(make_mlp(8, 3), compute_fixed_batch_size_loss)
    fit_module(module, loader, callback, limit_train_batches=batch_limit)
    assert callback.history


def compute_residual_loss(net, batch):
    hidden = net[:3](batch[0])
    return functional.mse_loss(net[3](hidden) + hidden[:, :3], batch[0][:, :3])


def compute_gaussian_nll(net, batch):
    mean, scale, _ = net(batch[0]).T
    distribution = torch.distributions.Normal(mean, functional.softplus(scale))
    return -distribution.log_prob(batch[1].float()).mean()


@pytest.mark.parametrize(
    "loss", [compute_residual_loss, compute_gaussian_nll], ids=["residual output", "likelihood"]
)
def test_loss_without_inferable_targets_is_pretrained_without_evaluation(loss):
    callback = PretrainCallback(data=list(X), epochs=1)
    fit_module(ToyModule(make_mlp(8, 3), loss), (X, Y), callback)
    assert callback.history
    assert "not evaluated" in str(callback.verdict)
