import torch
from network_helpers import compute_log_probabilities, enumerate_states, make_stack, train_module

from pretrain_lightning import Stack
from pretrain_lightning.nn.boltzmann import reconstruct_inputs
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.objectives import DBM, DeepAutoencoder, WakeSleep

TRAIN_INDICES = torch.tensor([7, 56, 21] * 20)
TRAIN_STATES = enumerate_states(6)[TRAIN_INDICES]


def train_stack(objective, sizes, step_count):
    stack = Stack.dense(sizes).double()
    objective.prepare_stack(stack)
    objective.setup(stack, None)
    train_module(objective, stack, TRAIN_STATES, step_count, RandomGenerator(0))
    return stack.requires_grad_(False)


def test_dbm_gradient_matches_centred_exact_likelihood_gradient():
    stack = make_stack(4, 3, 2, scale=0.35)
    objective = DBM(k=30)
    objective.prepare_stack(stack)
    v = enumerate_states(4)[[3, 9]].repeat(20_000, 1)
    _, gradients = objective.compute_gradients(stack, v, RandomGenerator(0))
    loss = -compute_log_probabilities(stack)[[3, 9]].mean()
    first, second = stack
    *weight_gradients, visible_gradient, middle_gradient, top_gradient = torch.autograd.grad(
        loss,
        [first.weight, second.weight, first.visible_bias, first.hidden_bias, second.hidden_bias],
    )
    bias_gradients = [visible_gradient, 2 * middle_gradient, top_gradient]
    centres = [objective.state[f"centre{level}"].double() for level in range(3)]
    for level, exact_gradient in enumerate([2 * weight_gradients[0], weight_gradients[1]]):
        expected = (
            exact_gradient
            - bias_gradients[level + 1].outer(centres[level])
            - centres[level + 1].outer(bias_gradients[level])
        )
        torch.testing.assert_close(gradients[stack[level].weight], expected, atol=0.04, rtol=0)
    expected = top_gradient - gradients[second.weight] @ centres[1]
    torch.testing.assert_close(gradients[second.hidden_bias], expected, atol=0.02, rtol=0)


def test_dbm_training_increases_exact_likelihood():
    stack = train_stack(DBM(optimizer="sgd", lr=0.2, momentum=0), [6, 4, 2], 400)
    # The initial log-likelihood is -4.2.
    assert compute_log_probabilities(stack)[TRAIN_INDICES].mean() > -2


def test_wake_sleep_increases_exact_likelihood():
    stack = train_stack(WakeSleep(lr=0.03, k=3), [6, 4, 3], 500)
    means = stack[0].decode(enumerate_states(4))
    log_conditionals = TRAIN_STATES @ means.log().T + (1 - TRAIN_STATES) @ (1 - means).log().T
    log_priors = compute_log_probabilities([stack[1]])
    assert (log_conditionals + log_priors).logsumexp(1).mean() > -2


def test_deep_autoencoder_reconstructs_with_untied_weights():
    stack = train_stack(DeepAutoencoder(lr=0.05), [6, 5, 2], 300)
    v = TRAIN_STATES
    assert (reconstruct_inputs(stack, v) - v).abs().max() < 0.1
    assert not any(torch.equal(layer.weight, layer.down_weight) for layer in stack)
