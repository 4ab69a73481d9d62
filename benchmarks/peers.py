"""Baseline implementations with scikit-learn, learnergy and plain Lightning."""

import contextlib
import io
import itertools
import logging
import warnings

import pytorch_lightning as pl
import torch
from sklearn.neural_network import BernoulliRBM, MLPClassifier
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

logging.disable(logging.WARNING)
warnings.simplefilter("ignore")

SILENT_TRAINER_OPTIONS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def fit_sklearn_rbm(x, hidden_size, batch_size, epochs):
    rbm = BernoulliRBM(hidden_size, learning_rate=0.01, batch_size=batch_size, n_iter=epochs)
    rbm.fit(x.numpy())


def fit_sklearn_network(x, y, hidden_sizes, batch_size, epochs):
    """Fit one RBM per hidden layer, and then an MLP classifier."""
    features = x
    for size in hidden_sizes:
        features = BernoulliRBM(size, n_iter=epochs, batch_size=batch_size).fit_transform(features)
    classifier = MLPClassifier(
        hidden_sizes, max_iter=epochs, n_iter_no_change=epochs, batch_size=batch_size
    )
    classifier.fit(x, y)


def fit_learnergy(class_name, x, batch_size, epochs, **settings):
    from learnergy.models import bernoulli, gaussian

    model_class = getattr(bernoulli, class_name, None) or getattr(gaussian, class_name)
    with contextlib.redirect_stderr(io.StringIO()):
        dataset = TensorDataset(x, torch.zeros(len(x)))
        model_class(learning_rate=0.001, momentum=0.9, **settings).fit(dataset, batch_size, epochs)


class BaselineModule(pl.LightningModule):
    """A module that minimises `loss_function(module, *batch)` by autograd, and logs every step."""

    def __init__(self, module, loss_function, optimizer_name="sgd", lr=0.01):
        super().__init__()
        self.module = module
        self.loss_function = loss_function
        self.optimizer_name = optimizer_name
        self.lr = lr

    def training_step(self, batch):
        loss = self.loss_function(self.module, *batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss_function(self.module, *batch))

    def configure_optimizers(self):
        if self.optimizer_name == "sgd":
            return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)
        return torch.optim.AdamW(self.parameters(), self.lr)


def fit_module(module, tensors, batch_size, epochs=1, validation_tensors=None, accelerator="cpu"):
    trainer = pl.Trainer(
        accelerator=accelerator,
        devices=1,
        max_epochs=epochs,
        num_sanity_val_steps=0,
        limit_val_batches=1.0 if validation_tensors else 0,
        **SILENT_TRAINER_OPTIONS,
    )
    validation_loader = validation_tensors and DataLoader(TensorDataset(*validation_tensors), 1000)
    train_loader = DataLoader(TensorDataset(*tensors), batch_size, shuffle=True)
    trainer.fit(module, train_loader, validation_loader)


class TiedLinear(nn.Module):
    """A linear encoder whose decoder uses the transposed weights."""

    def __init__(self, visible_size, hidden_size):
        super().__init__()
        self.encoder = nn.Linear(visible_size, hidden_size)
        self.visible_bias = nn.Parameter(torch.zeros(visible_size))

    def decode_hidden(self, h):
        return F.linear(h, self.encoder.weight.T, self.visible_bias)

    def compute_free_energy(self, v):
        return -v @ self.visible_bias - F.softplus(self.encoder(v)).sum(1)


def compute_rbm_loss(layer, v):
    """Return the surrogate loss whose gradient is that of CD-1."""
    with torch.no_grad():
        negative_v = layer.decode_hidden(layer.encoder(v).sigmoid().bernoulli()).sigmoid()
    return layer.compute_free_energy(v).mean() - layer.compute_free_energy(negative_v).mean()


def make_batch_norm_mlp(sizes):
    layers = []
    for input_size, output_size in itertools.pairwise(sizes):
        layers += [nn.Linear(input_size, output_size), nn.BatchNorm1d(output_size), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], 10))


def compute_virtual_adversarial_loss(network, x, y):
    """Return the published VAT loss, with two unlabelled samples per labelled sample."""
    unlabelled = torch.cat([x, x])
    probabilities = network(unlabelled).softmax(1)
    targets = probabilities.detach()
    perturbation = (1e-2 * F.normalize(torch.randn_like(unlabelled))).requires_grad_()
    perturbed_loss = F.cross_entropy(network(unlabelled + perturbation), targets)
    (gradient,) = torch.autograd.grad(perturbed_loss, perturbation)
    adversarial_loss = F.cross_entropy(network(unlabelled + F.normalize(gradient)), targets)
    supervised_loss = F.cross_entropy(network(x), y)
    return supervised_loss + adversarial_loss + torch.special.entr(probabilities).sum(1).mean()


def compute_autoencoder_loss(layer, v, noise=0.0, contraction=0.0, sparsity=None):
    h = layer.encoder(v * (torch.rand_like(v) > noise) if noise else v).sigmoid()
    loss = F.binary_cross_entropy_with_logits(layer.decode_hidden(h), v, reduction="sum") / len(v)
    if contraction:
        jacobian_norms = (h * (1 - h)).square() @ layer.encoder.weight.square().sum(1)
        loss += contraction * jacobian_norms.mean()
    if sparsity:
        loss += 5 * (h.mean(0) - sparsity).square().sum()
    return loss


def compute_conv_autoencoder_loss(conv, v):
    h = conv(v * (torch.rand_like(v) > 0.25)).sigmoid()
    logits = F.conv_transpose2d(h, conv.weight)
    return F.binary_cross_entropy_with_logits(logits, v, reduction="sum") / len(v)


def compute_dbm_loss(layers, v, chains):
    """Return the DBM surrogate loss, with 10 mean-field steps and 5 persistent Gibbs steps."""
    layer1, layer2 = layers

    def compute_h1_mean(v, h2):
        return (layer1.encoder(v) + F.linear(h2, layer2.encoder.weight.T)).sigmoid()

    def compute_energy(v, h1, h2):
        visible_term = v @ layer1.visible_bias
        layer1_term = (layer1.encoder(v) * h1).sum(1)
        layer2_term = (layer2.encoder(h1) * h2).sum(1)
        return -(visible_term + layer1_term + layer2_term).mean()

    with torch.no_grad():
        h2 = layer2.encoder(layer1.encoder(v).sigmoid()).sigmoid()
        for _ in range(10):
            h1 = compute_h1_mean(v, h2)
            h2 = layer2.encoder(h1).sigmoid()
        chain_h1 = chains.get("h1", h1)
        for _ in range(5):
            chain_v = layer1.decode_hidden(chain_h1).sigmoid().bernoulli()
            chain_h2 = layer2.encoder(chain_h1).sigmoid().bernoulli()
            chain_h1 = compute_h1_mean(chain_v, chain_h2).bernoulli()
        chains["h1"] = chain_h1
    return compute_energy(v, h1, h2) - compute_energy(chain_v, chain_h1, chain_h2)


@torch.no_grad()
def run_ais(layer, chain_count, step_count):
    """Return the log importance weights of annealed importance sampling."""
    h = torch.rand(chain_count, layer.encoder.out_features).round()
    log_weights = 0
    for previous_beta, beta in torch.linspace(0, 1, step_count + 1).unfold(0, 2, 1).tolist():
        logits = layer.decode_hidden(h)
        log_weights += (F.softplus(beta * logits) - F.softplus(previous_beta * logits)).sum(1)
        log_weights += (beta - previous_beta) * h @ layer.encoder.bias
        v = (beta * logits).sigmoid().bernoulli()
        h = (beta * layer.encoder(v)).sigmoid().bernoulli()
    return log_weights


def make_mlp(sizes, dropout=0.0):
    layers = []
    for input_size, output_size in itertools.pairwise(sizes[:-1]):
        layers += [nn.Linear(input_size, output_size), nn.Sigmoid(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def compute_classifier_loss(network, x, y):
    return F.cross_entropy(network(x), y)


def run_paper_schedule(
    x, y, validation_tensors, pretraining_epochs, finetuning_epochs, accelerator
):
    """Pretrain every layer as an RBM and then as a denoising autoencoder, and fine-tune."""
    network = make_mlp([784, 1000, 1000, 1000, 10])
    features = x

    def compute_denoising_loss(layer, v):
        return compute_autoencoder_loss(layer, v, noise=0.25)

    for linear in network[:-1:3]:
        layer = TiedLinear(linear.in_features, linear.out_features)
        for loss_function in (compute_rbm_loss, compute_denoising_loss):
            module = BaselineModule(layer, loss_function)
            fit_module(module, [features], 128, pretraining_epochs, None, accelerator)
        linear.load_state_dict(layer.encoder.state_dict())
        features = layer.encoder(features).sigmoid().detach()
    classifier = BaselineModule(network, compute_classifier_loss)
    fit_module(classifier, [x, y], 128, finetuning_epochs, validation_tensors, accelerator)
