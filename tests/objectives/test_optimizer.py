import pytest
import torch

from pretrain_lightning.objectives.optimizer import OptimizerConfig, step_without_hooks


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_step_without_hooks_is_bitwise_equal_to_optimizer_step(name):
    final_parameters = []
    for step_optimizer in (step_without_hooks, lambda optimizer: optimizer.step()):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(40))
        bias = torch.nn.Parameter(torch.randn(40))
        groups = [{"params": [weight], "weight_decay": 0.1}, {"params": [bias], "weight_decay": 0}]
        optimizer = OptimizerConfig(optimizer=name, lr=0.1).build_optimizer(groups)
        for step_index in range(6):
            weight.grad = torch.randn(40)
            # The optimiser state of `bias` is created later than that of `weight`.
            bias.grad = torch.randn(40) if step_index > 2 else None
            step_optimizer(optimizer)
        final_parameters.append(torch.cat([weight, bias]))
    assert torch.equal(*final_parameters)
