"""Long documents, image input types, invalid checkpoints, and checkpoint selection."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint_helpers import WORDS, make_images, make_messages
from cli_helpers import get_train_error
from PIL import Image
from sklearn.datasets import load_digits

from pretrain_lightning import InputError
from pretrain_lightning.data.features import checkpoint_spec
from pretrain_lightning.data.features.backbone import Backbone
from pretrain_lightning.data.image.decoder import ImageDecoder
from pretrain_lightning.estimators.lists import make_list_source
from pretrain_lightning.nn import checkpoint_loading
from pretrain_lightning.nn.backbones import TextEncoder

transformers = pytest.importorskip("transformers")


def load_backbone(directory, medium="text"):
    return Backbone.from_name(str(directory), medium, "Do without")


@torch.no_grad()
def compute_hidden_states(directory, texts):
    batch = transformers.AutoTokenizer.from_pretrained(directory)(
        texts, padding=True, return_tensors="pt"
    )
    output = transformers.AutoModel.from_pretrained(directory)(**batch)
    return output.last_hidden_state, batch["attention_mask"][..., None]


def test_text_features_are_the_masked_mean(bert):
    texts = [" ".join(WORDS[start : 2 * start]) for start in (5, 0, 12, 1, 5, 3)]
    hidden, mask = compute_hidden_states(bert, texts)
    expected = (hidden * mask).sum(1) / mask.sum(1)
    np.testing.assert_allclose(load_backbone(bert).compute_features(texts), expected, atol=1e-5)


@pytest.mark.parametrize("prefix", ["", "jlx jkx "], ids=["no_prefix", "prefix"])
def test_long_document_is_pooled_over_all_windows(bert, prefix):
    windows = [" ".join(WORDS[start : start + 11]) for start in (0, 11, 22)]
    hidden, mask = compute_hidden_states(bert, [prefix + window for window in windows])
    expected = (hidden * mask).sum((0, 1)) / mask.sum()
    features = Backbone.from_name(str(bert), "text", "", prefix).compute_features(
        [" ".join(windows)]
    )
    np.testing.assert_allclose(features[0], expected, atol=1e-5)


def test_windows_cover_each_text_and_respect_the_token_limit(bert):
    rng = np.random.default_rng(0)
    fragments = [*WORDS[:5], " ", " ", "字", ".", "z" * 30]
    texts = [" ".join("".join(rng.choice(fragments, size)).split()) for size in range(0, 400, 9)]
    windows = TextEncoder(bert, "cpu", "aax ")._split_into_windows(texts)
    assert max(window.token_count for window in windows) == 16
    for index, text in enumerate(texts):
        covered = "".join(window.text for window in windows if window.text_index == index)
        assert sorted(covered.replace(" ", "")) == sorted(text.replace(" ", ""))


def test_image_features_are_independent_of_input_type(vit):
    image = make_images(2)[0][0]
    image.save("a.png")
    pixels = np.asarray(image)
    representations = [image, Path("a.png"), pixels, pixels / 255, pixels.transpose(2, 0, 1)]
    batch = transformers.AutoImageProcessor.from_pretrained(vit)(image, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(vit)(**batch).last_hidden_state[:, 0]
    features = load_backbone(vit, "pictures").compute_features(representations, ImageDecoder())
    np.testing.assert_allclose(features, expected.detach().expand(5, -1), atol=1e-5)


def test_neither_pickles_nor_code_are_loaded(bert):
    shutil.copytree(bert, "pickled")
    shutil.copytree(bert, "custom_code")
    Path("pickled/model.safetensors").rename("pickled/pytorch_model.bin")
    Path("custom_code/custom.py").write_text("open('ran', 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    config = {"model_type": "custom", "auto_map": classes}
    Path("custom_code/config.json").write_text(json.dumps(config))
    for name, cause in (("pickled", "model.safetensors"), ("custom_code", "custom code")):
        with pytest.raises(InputError, match=cause):
            load_backbone(name)
    assert not Path("ran").exists()


def test_incomplete_or_mismatched_checkpoint_is_rejected(bert, vit):
    config = Path(shutil.copytree(bert, "deeper"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
    shutil.copytree(bert, "no_vocab", ignore=shutil.ignore_patterns("tok*", "vocab*"))
    for name, cause in (
        ("deeper", "lacks the weights"),
        ("no_vocab", "tokenizer"),
        (vit, "not a text encoder"),
    ):
        with pytest.raises(InputError, match=cause):
            load_backbone(name)


@pytest.mark.parametrize(
    "library, name",
    [("py3langid", "auto"), ("sentence_transformers", "./copy")],
    ids=["language_detection", "text_encoder"],
)
def test_error_for_a_missing_library_names_both_fixes(bert, monkeypatch, library, name):
    shutil.copytree(bert, "copy")
    checkpoint_loading._import_sentence_transformer_class.cache_clear()
    monkeypatch.setitem(sys.modules, library, None)
    make_messages(30).to_csv("rows.csv")
    error = get_train_error(
        "data=text", "data.path=rows.csv", "data.target=topic", f"backbone={name}"
    )
    assert "pip install" in error and "backbone=none" in error


def get_selected_checkpoints(items, monkeypatch):
    names = []
    monkeypatch.setattr(Backbone, "from_name", lambda name, *_: names.append(name))
    checkpoint_spec.CheckpointSpec().attach_features(make_list_source(items))
    return names


def test_auto_selects_text_backbone_by_language(monkeypatch):
    english = ["Where is my card?", "usb c cable 2m", "Please cancel the order"] * 20
    assert get_selected_checkpoints(english, monkeypatch) == [
        checkpoint_spec.DEFAULT_ENGLISH_BACKBONE
    ]
    for non_english in ("Wo ist meine Karte?", "我的卡丢了"):
        names = get_selected_checkpoints(english + [non_english] * 10, monkeypatch)
        assert names == [checkpoint_spec.DEFAULT_MULTILINGUAL_BACKBONE]


def test_auto_selects_image_backbone_only_for_natural_images(monkeypatch):
    assert get_selected_checkpoints(make_images(6)[0], monkeypatch) == [
        checkpoint_spec.DEFAULT_IMAGE_BACKBONE
    ]
    digits = [Image.fromarray((15 * x).astype(np.uint8)) for x in load_digits().images[:6]]
    assert not get_selected_checkpoints(digits, monkeypatch)
    assert not get_selected_checkpoints(
        [digit.resize((64, 64), Image.NEAREST) for digit in digits], monkeypatch
    )
