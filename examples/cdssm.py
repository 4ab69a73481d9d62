"""C-DSSM (Shen et al., 2014): ranking of Cranfield's abstracts for a query, compared with BM25.

    pip install bm25s
    python cdssm.py CRANFIELD_DIRECTORY

Pretraining uses only the abstracts. Of every five queries, two are for training, one selects the
weight of the combination with BM25, and two are for testing.
"""

import argparse
import re
from pathlib import Path

import bm25s
import numpy as np
import pytorch_lightning as pl
import torch
from scipy.stats import zscore
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import ndcg_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pretrain_lightning import JointObjective, pretrain

MAX_WORD_COUNT = 160
EMBEDDING_SIZE = 64
FEATURE_COUNT = 1024
# Number of words in the two crops that pretraining takes from each document.
QUERY_LENGTH = 10
PASSAGE_LENGTH = 48
LOGIT_SCALE = 8  # Factor on the cosine similarities before the softmax.


class Encoder(nn.Module):
    """A max-pooled convolution over word vectors, which are sums of letter-trigram embeddings."""

    def __init__(self, vocabulary):
        super().__init__()
        vectorizer = CountVectorizer(analyzer="char_wb", ngram_range=(3, 3))
        trigram_counts = vectorizer.fit_transform(vocabulary)
        self.register_buffer("trigram_ids", torch.from_numpy(trigram_counts.indices).long())
        self.register_buffer("word_offsets", torch.from_numpy(trigram_counts.indptr[:-1]).long())
        self.trigrams = nn.EmbeddingBag(trigram_counts.shape[1], EMBEDDING_SIZE, mode="sum")
        self.convolution = nn.Conv1d(EMBEDDING_SIZE, FEATURE_COUNT, 3, padding=1)
        self.norms = nn.Sequential(nn.LayerNorm(FEATURE_COUNT), nn.BatchNorm1d(FEATURE_COUNT))
        self.semantic = nn.Sequential(nn.Linear(FEATURE_COUNT, FEATURE_COUNT), nn.Tanh())
        with torch.no_grad():  # Initialise near a bag of words, with small weights on the context.
            self.trigrams.weight *= 0.1
            self.convolution.weight[..., ::2] *= 0.1
            self.semantic[0].weight *= 0.1

    def forward(self, word_ids):
        word_vectors = self.trigrams(self.trigram_ids, self.word_offsets)
        embeddings = nn.functional.embedding(word_ids, word_vectors, padding_idx=0)
        pooled = self.norms(self.convolution(embeddings.mT).max(2).values)
        return nn.functional.normalize(pooled + self.semantic(pooled))


class Cropping(JointObjective):
    """A contrastive loss between two random crops of each document (Izacard et al., 2022)."""

    def loss(self, encoder, documents):
        queries = encoder(crop_documents(documents, QUERY_LENGTH))
        passages = encoder(crop_documents(documents, PASSAGE_LENGTH))
        logits = LOGIT_SCALE * queries @ passages.T
        return nn.functional.cross_entropy(logits, torch.arange(len(queries)))


def crop_documents(documents, crop_length):
    """Return `crop_length` consecutive word ids of each document, wrapping around at its end."""
    lengths = (documents > 0).sum(1, keepdim=True).clamp(min=1)
    starts = (torch.rand(lengths.shape) * (lengths - crop_length // 2).clamp(min=1)).long()
    return documents.gather(1, (starts + torch.arange(crop_length)) % lengths)


class Ranker(pl.LightningModule):
    """A ranking model with in-batch negatives, which exclude the documents relevant to a query."""

    def __init__(self, encoder, queries, documents, relevance):
        super().__init__()
        self.encoder = encoder
        self.data = (queries, documents, relevance)

    def forward(self, queries, documents):
        return self.encoder(queries) @ self.encoder(documents).T

    def training_step(self, batch):
        queries, documents, relevance = self.data
        query_indices, document_indices = batch
        logits = LOGIT_SCALE * self(queries[query_indices], documents[document_indices])
        false_negative_mask = relevance[query_indices][:, document_indices].fill_diagonal_(False)
        logits = logits.masked_fill(false_negative_mask, -torch.inf)
        return nn.functional.cross_entropy(logits, torch.arange(len(query_indices)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-4)


def read_tokenized_texts(path, tag):
    texts = re.findall(f"<{tag}>(.*?)</{tag}>", path.read_text(), re.DOTALL)
    return bm25s.tokenize(texts, stopwords="en", return_ids=False, show_progress=False)


def read_cranfield(directory):
    """Return the tokenised queries and documents, and a boolean (queries, documents) relevance."""
    queries = read_tokenized_texts(directory / "cran.qry.xml", "title")
    documents = read_tokenized_texts(directory / "cran.all.1400.xml", "text")
    # The judgments identify a query by its 1-based position in the file, not by its <num>.
    query_numbers, _, document_numbers, grades = np.loadtxt(directory / "cranqrel.trec.txt", int).T
    relevance = np.zeros((len(queries), len(documents)), bool)
    relevance[query_numbers - 1, document_numbers - 1] = grades > 0
    return queries, documents, relevance


def encode_texts(texts, word_ids):
    """Return the word ids of `texts`, padded with 0 or truncated to a common length."""
    length = min(MAX_WORD_COUNT, max(map(len, texts)) + 2)
    padded_texts = [(text + [""] * length)[:length] for text in texts]
    return torch.tensor([[word_ids[word] for word in text] for text in padded_texts])


def compute_cdssm_scores(queries, documents, relevance, pretraining_epochs, epochs):
    """Train on the pairs in `relevance`, and return similarities of shape (queries, documents)."""
    pl.seed_everything(0, verbose=False)
    vocabulary = ["", *sorted({word for text in queries + documents for word in text})]
    word_ids = {word: index for index, word in enumerate(vocabulary)}
    queries = encode_texts(queries, word_ids)
    documents = encode_texts(documents, word_ids)
    encoder = Encoder(vocabulary)
    relevance = torch.from_numpy(relevance)
    if pretraining_epochs:
        objective = Cropping(lr=0.005, lr_schedule="one_cycle", weight_decay=0.1)
        pretrain(encoder, documents, [objective], epochs=pretraining_epochs, batch_size=128)
    ranker = Ranker(encoder, queries, documents, relevance)
    pl.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(ranker, DataLoader(TensorDataset(*relevance.nonzero().T), 64, shuffle=True))
    with torch.no_grad():
        return ranker.eval()(queries, documents).numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--pretraining-epochs", type=int, default=70)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    queries, documents, relevance = read_cranfield(options.directory)
    fold_ids = np.arange(len(queries)) % 5
    train_mask = fold_ids < 2
    validation_mask = fold_ids == 2
    test_mask = fold_ids > 2

    def compute_ndcg(scores, query_mask):
        return ndcg_score(relevance[query_mask], scores[query_mask], k=10)

    def print_ndcg(name, scores):
        validation_ndcg = compute_ndcg(scores, validation_mask)
        test_ndcg = compute_ndcg(scores, test_mask)
        print(f"{name}: validation {validation_ndcg:.3f}, test {test_ndcg:.3f} nDCG@10", flush=True)

    bm25 = bm25s.BM25()
    bm25.index(documents, show_progress=False)
    bm25_scores = np.stack([bm25.get_scores(query) for query in queries])
    print_ndcg("BM25", bm25_scores)
    train_relevance = relevance & train_mask[:, None]
    systems = {"C-DSSM": options.pretraining_epochs, "C-DSSM without pretraining": 0}
    for name, pretraining_epochs in systems.items():
        cdssm_scores = compute_cdssm_scores(
            queries, documents, train_relevance, pretraining_epochs, options.epochs
        )
        print_ndcg(name, cdssm_scores)
        blends = [
            zscore(bm25_scores, 1) + weight * zscore(cdssm_scores, 1)
            for weight in (0.25, 0.5, 1, 2)
        ]
        best_blend = max(blends, key=lambda scores: compute_ndcg(scores, validation_mask))
        print_ndcg(f"{name}, with BM25", best_blend)
