"""Adaptation of pretrained checkpoints, and distillation from `teacher=`."""

import numpy as np
import pytest
import torch
from checkpoint_helpers import make_images, make_messages
from lightning_helpers import (
    ToyModule,
    compute_error_rate,
    copy_state_dict,
    fit_module,
    get_changed_names,
    make_clusters,
    make_mlp,
)
from torch import nn
from torch.utils.data import DataLoader

from pretrain_lightning import InputError, PretrainCallback
from pretrain_lightning.data.features.backbone import Backbone


@pytest.fixture
def text_task(bert):
    """Return a BERT with topic-specific embeddings, a loader of 6 labelled texts, and 150 texts."""
    import transformers

    net = transformers.AutoModelForSequenceClassification.from_pretrained(bert, num_labels=3)
    with torch.no_grad():
        topic_offsets = 0.006 * torch.randn(3, 48)
        net.bert.embeddings.word_embeddings.weight[5:] += topic_offsets.repeat_interleave(40, 0)
        attention = net.bert.encoder.layer[0].attention
        for layer in (attention.self.value, attention.output.dense):
            layer.weight += 2 * torch.eye(48)
        net.bert.encoder.layer[0].output.LayerNorm.weight += 0.1 * torch.randn(48)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    encodings = tokenizer(list(make_messages(150)["text"]), return_tensors="pt")
    labelled_batch = {key: tensor[:6] for key, tensor in encodings.items()}
    labelled_batch["labels"] = torch.arange(6) % 3
    return net, DataLoader([transformers.BatchEncoding(labelled_batch)], None), encodings


def compute_model_loss(net, batch):
    return net(**batch).loss


def compute_text_error_rate(net, encodings):
    predictions = net.eval()(**encodings).logits.argmax(1)
    return float((predictions != torch.arange(150) % 3).float().mean())


def get_trainable_names(net):
    return {name for name, parameter in net.named_parameters() if parameter.requires_grad}


def test_unlabelled_data_reduces_checkpoint_error_with_small_weight_changes(text_task):
    net, loader, encodings = text_task
    initial_state = copy_state_dict(net)
    fit_module(ToyModule(net, compute_model_loss), loader, PretrainCallback(epochs=2))
    head_names = {name for name in initial_state if "pooler" in name or "class" in name}
    assert get_changed_names(net, initial_state) <= head_names
    supervised_error = compute_text_error_rate(net, encodings)
    net.load_state_dict(initial_state)
    callback = PretrainCallback(data=encodings, epochs=2)
    fit_module(ToyModule(net, compute_model_loss), loader, callback)
    assert [record.name for record in callback.history] == ["head", "self_training"]
    assert compute_text_error_rate(net, encodings) < 0.7 * supervised_error
    encoder_names = [name for name in initial_state if "encoder" in name]
    changes = [net.state_dict()[name] - initial_state[name] for name in encoder_names]
    assert 0 < max(change.abs().max() for change in changes) < 0.002


def test_lora_adaptation_updates_only_trainable_parameters(text_task):
    import peft

    net, loader, encodings = text_task
    net = peft.get_peft_model(net, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    initial_state = copy_state_dict(net)
    trainable_names = get_trainable_names(net)
    callback = PretrainCallback(data=encodings, epochs=2, dirpath="cache")
    fit_module(ToyModule(net, compute_model_loss), loader, callback)
    assert get_changed_names(net, initial_state) == trainable_names
    assert get_trainable_names(net) == trainable_names


@pytest.mark.parametrize("freeze_method", ["optimizer", "no_grad", "hook"])
def test_frozen_backbone_is_not_updated(text_task, freeze_method):
    net, loader, encodings = text_task

    class ProbeModule(ToyModule):
        def configure_optimizers(self):
            optimized_module = net.classifier if freeze_method == "optimizer" else self
            return torch.optim.SGD(optimized_module.parameters(), 0)

    class HookFreezingModule(ProbeModule):
        def on_train_epoch_start(self):
            net.bert.requires_grad_(False)

    if freeze_method == "no_grad":
        net.bert.forward = torch.no_grad()(net.bert.forward)
    initial_state = copy_state_dict(net)
    module_class = HookFreezingModule if freeze_method == "hook" else ProbeModule
    fit_module(module_class(net, compute_model_loss), loader, PretrainCallback(data=encodings))
    changed_names = get_changed_names(net, initial_state)
    assert "classifier.weight" in changed_names
    assert not [name for name in changed_names if "encoder" in name or "embeddings" in name]


def test_teacher_receives_denormalised_images_and_is_distilled(vit, monkeypatch):
    images, colours = make_images(60, side=16)
    pixels = np.array([np.asarray(image.resize((4, 4)).resize((16, 16))) for image in images])
    pixels[0, 0, :2] = [[0], [255]]
    channel_means = torch.tensor([0.4, 0.5, 0.6])[:, None, None]
    x = (torch.tensor(pixels).movedim(-1, 1) / 255 - channel_means) / 0.2
    y = torch.tensor(colours == "red").long()
    received_images = set()
    compute_features = Backbone.compute_features

    def record_images(self, arrays, *args, **kwargs):
        received_images.update(array.tobytes() for array in arrays)
        return compute_features(self, arrays, *args, **kwargs)

    monkeypatch.setattr(Backbone, "compute_features", record_images)
    net = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))
    callback = PretrainCallback(data=x, teacher=vit, epochs=15)
    fit_module(ToyModule(net), (x[:4], y[:4]), callback)
    assert received_images == {array.tobytes() for array in pixels}
    distillation, _ = callback.history
    assert distillation.curves["loss"][-1] < 0.7 * distillation.curves["loss"][0]
    assert compute_error_rate(net, x, y) == 0


def test_teacher_rejects_non_image_inputs():
    with pytest.raises(InputError, match="needs a network whose only input is a batch of images"):
        fit_module(ToyModule(make_mlp(8, 3)), make_clusters(), PretrainCallback(teacher="auto"))


def test_teacher_rejects_schedule_without_distillation():
    with pytest.raises(InputError, match="schedule= has no distillation step"):
        PretrainCallback(["rbm"], teacher="auto")


def test_tuple_of_tokens_and_mask_is_read_as_one_dataset(text_task, capsys):
    """Check the case of an all-ones mask, on which the traced features do not depend."""
    net, _, encodings = text_task
    tokens = encodings["input_ids"]
    mask = encodings["attention_mask"]
    module = ToyModule(net, lambda net, batch: net(batch[0], batch[1], labels=batch[2]).loss)
    callback = PretrainCallback(data=(tokens, mask), epochs=1)
    fit_module(module, (tokens[:6], mask[:6], torch.arange(6) % 3), callback)
    assert "pseudo-labels for 150 samples" in capsys.readouterr().err


def test_adaptation_learns_from_one_label_per_class(text_task):
    net, loader, encodings = text_task
    batch = {key: tensor[:3] for key, tensor in loader.dataset[0].items()}
    callback = PretrainCallback(data=encodings, epochs=1)
    fit_module(ToyModule(net, compute_model_loss), DataLoader([batch], None), callback)
    assert compute_text_error_rate(net, encodings) < 0.4
