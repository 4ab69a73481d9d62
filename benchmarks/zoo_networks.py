"""Common architectures for zoo.py, written without any support for pretraining."""

import torch
from torch import nn
from torch.nn import functional as F
from zoo_data import MINILM_NAME


def make_mlp(width=256, activation=nn.ReLU):
    hidden_layers = [nn.Linear(784, width), activation(), nn.Linear(width, width), activation()]
    return nn.Sequential(nn.Flatten(), *hidden_layers, nn.Linear(width, 10))


def make_batch_norm_mlp():
    layers = []
    for in_features, out_features in ((784, 128), (128, 128), (128, 64)):
        layers += [nn.Linear(in_features, out_features), nn.BatchNorm1d(out_features), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(64, 10))


class TabularResNet(nn.Module):
    def __init__(self, numeric_count, cardinalities, width=128):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(size, 8) for size in cardinalities)
        self.stem = nn.Linear(numeric_count + 8 * len(cardinalities), width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm1d(width),
                nn.Linear(width, 2 * width),
                nn.ReLU(),
                nn.Dropout(0.1),
                nn.Linear(2 * width, width),
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, numeric_features, category_ids):
        embedded_columns = [
            embedding(category_ids[:, column_index])
            for column_index, embedding in enumerate(self.embeddings)
        ]
        x = self.stem(torch.cat([numeric_features, *embedded_columns], 1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(out_channels)
        self.skip = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)

    def forward(self, x):
        out = self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x)))))
        out += self.skip(x)
        return F.relu(out)


def make_resnet():
    stem = [nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]
    blocks = [ResidualBlock(16, 32, 2), ResidualBlock(32, 64, 2)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def make_vgg():
    layers = []
    blocks = ((1, 16, True), (16, 32, True), (32, 32, False), (32, 64, True))
    for in_channels, out_channels, has_pooling in blocks:
        layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU()]
        if has_pooling:
            layers.append(nn.MaxPool2d(2))
    head = [nn.Flatten(), nn.Linear(576, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)]
    return nn.Sequential(*layers, *head)


def make_transformer(width, depth):
    layer = nn.TransformerEncoderLayer(
        width, 4, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
    )
    return nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False)


class ViT(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.patch_embedding = nn.Conv2d(1, width, 7, 7)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.position_embedding = nn.Parameter(0.02 * torch.randn(1, 17, width))
        self.encoder = make_transformer(width, 2)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        x = self.patch_embedding(x).flatten(2).mT
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], 1) + self.position_embedding
        return self.head(self.encoder(x)[:, 0])


class RowLSTM(nn.Module):
    """An LSTM that reads an image as a sequence of pixel rows."""

    def __init__(self, width=96):
        super().__init__()
        self.lstm = nn.LSTM(28, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        hidden_states, _ = self.lstm(x[:, 0])
        return self.head(hidden_states[:, -1])


class TextTransformer(nn.Module):
    def __init__(self, vocabulary_size, sequence_length, width=64):
        super().__init__()
        self.word_embedding = nn.Embedding(vocabulary_size, width, padding_idx=0)
        self.position_embedding = nn.Embedding(sequence_length, width)
        self.encoder = make_transformer(width, 1)
        self.head = nn.Linear(width, 4)

    def forward(self, tokens):
        token_mask = (tokens != 0)[..., None]
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.word_embedding(tokens) + self.position_embedding(positions)
        x = self.encoder(x, src_key_padding_mask=tokens == 0)
        return self.head((x * token_mask).sum(1) / token_mask.sum(1))


def make_convnet(channel_count=1, image_size=28):
    layers = []
    for in_channels, out_channels in ((channel_count, 16), (16, 32)):
        layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    feature_count = 32 * (image_size // 4) ** 2
    head = [nn.Flatten(), nn.Linear(feature_count, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers, *head)


def make_regressor(width=128):
    hidden_layers = [nn.LazyLinear(width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden_layers, nn.Linear(width, 1))


def make_signal_convnet(width=48):
    layers = []
    for in_channels in (32, width, width):
        convolution = nn.Conv1d(in_channels, width, 5, padding=2)
        layers += [convolution, nn.BatchNorm1d(width), nn.ReLU(), nn.MaxPool1d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 10))


def make_student_convnet():
    layers = []
    for in_channels, out_channels in ((3, 16), (16, 32), (32, 64), (64, 128)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


class MiniLMClassifier(nn.Module):
    def __init__(self, class_count):
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(
            MINILM_NAME, num_labels=class_count
        )
        self.train()

    def forward(self, tokens, attention_mask):
        return self.model(input_ids=tokens, attention_mask=attention_mask).logits
