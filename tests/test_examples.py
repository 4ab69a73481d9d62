"""Runs the example applications on small synthetic data sets with known solutions."""

import itertools
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from cli_helpers import ROOT
from PIL import Image
from scipy import stats
from scipy.io import wavfile

from pretrain_lightning.training.budget import ComputeBudget, StageLength


def load_example(name):
    return runpy.run_path(str(ROOT / "examples" / name))


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Return a function that runs an example, and returns each system's printed test metric."""

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, ".", *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        matches = re.findall(r"^(.+?):.* ([\d.]+)%? \D[\w @]*$", capsys.readouterr().out, re.M)
        return {system: float(value) for system, value in matches}

    return run_script


def test_viterbi_matches_exhaustive_search():
    decode_viterbi = load_example("speech_hmm.py")["decode_viterbi"]
    arcs = [("a", [0, 1], 0, 1), ("b", [2], 0, 1), ("c", [1, 3], 1, 2)]
    candidates = [
        (np.repeat(chain, np.diff([0, *boundaries, 6])), words)
        for words, chain in ((["a", "c"], [0, 1, 1, 3]), (["b", "c"], [2, 1, 3]))
        for boundaries in itertools.combinations(range(1, 6), len(chain) - 1)
    ]
    for scores in np.random.default_rng(0).normal(size=(20, 6, 4)):
        path_scores = [scores[range(6), states].sum() for states, _ in candidates]
        expected_path, expected_words = candidates[np.argmax(path_scores)]
        words, path = decode_viterbi(scores, arcs)
        assert words == expected_words
        assert path.tolist() == expected_path.tolist()


def test_speech_example_transcribes_tone_sequences(run_example):
    rng = np.random.default_rng(0)
    frequencies = {"LOW": 400, "HIGH": 2400}
    transcripts = [["LOW", "HIGH"], ["HIGH", "LOW"], ["HIGH", "LOW", "HIGH"]] * 8
    Path("etc").mkdir()
    Path("etc/an4.dic").write_text("LOW L\nHIGH H\n")
    for split in ("train", "test"):
        file_ids = [f"{split}{index // 6}/{index}" for index in range(24)]
        for file_id, words in zip(file_ids, transcripts, strict=True):
            pitches = np.repeat([0, *map(frequencies.get, words), 0], 2400)
            waveform = 3000 * np.sin(np.cumsum(pitches) * np.pi / 4000) * (pitches > 0)
            Path("wav", file_id).parent.mkdir(parents=True, exist_ok=True)
            wavfile.write(f"wav/{file_id}.wav", 8000, rng.normal(waveform, 100).astype(np.int16))
        Path(f"etc/an4_{split}.fileids").write_text("\n".join(file_ids))
        Path(f"etc/an4_{split}.transcription").write_text("\n".join(map(" ".join, transcripts)))
    errors = run_example("speech_hmm.py", "--epochs", 4)
    assert len(errors) == 3
    assert max(errors.values()) < 10


def test_joint_bayesian_matches_gaussian_likelihood_ratio():
    rng = np.random.default_rng(0)
    identities = np.arange(60_000) // 60
    features = 2 * rng.normal(size=(1000, 2))[identities] + rng.normal(size=(60_000, 2))
    first_features, second_features = rng.normal(size=(2, 200, 2))
    match_distribution, mismatch_distribution = (
        stats.multivariate_normal(cov=np.kron([[5.1, covariance], [covariance, 5.1]], np.eye(2)))
        for covariance in (4, 0)
    )
    pairs = np.hstack([first_features, second_features])
    expected = match_distribution.logpdf(pairs) - mismatch_distribution.logpdf(pairs)
    compute_log_odds = load_example("deepid.py")["fit_joint_bayesian"](features, identities)
    assert np.corrcoef(compute_log_odds(first_features, second_features), expected)[0, 1] > 0.99


def test_deepid_example_verifies_held_out_identities(run_example, monkeypatch):
    monkeypatch.setattr(ComputeBudget, "size_pretraining_stage", lambda *_: StageLength(1, 4))
    rng = np.random.default_rng(0)
    for directory in ("faces", "lists"):
        Path(directory).mkdir()
    for identity, mean_pixels in enumerate(rng.uniform(40, 215, (60, 4, 4, 3))):
        for image_index in range(3):
            image = Image.fromarray(rng.normal(mean_pixels, 5).astype(np.uint8)).resize((64, 64))
            image.save(f"faces/p{identity}_{image_index}.ppm")
    for fold, pair_type in itertools.product((1, 2), ("same", "diff")):
        identities = 10 * fold + np.arange(10)
        paired_identities = identities if pair_type == "same" else np.roll(identities, 1)
        pairs = zip(identities, paired_identities, strict=True)
        Path(f"lists/0{fold}_test_{pair_type}.txt").write_text(
            "".join(f"p{first}_0 p{second}_1\n" for first, second in pairs)
        )
    errors = run_example("deepid.py", "--epochs", 8)
    assert len(errors) == 4
    assert errors["DeepID"] < 20


def test_cdssm_example_outperforms_bm25_on_synonyms(run_example):
    rng = np.random.default_rng(0)
    query_words = ["red", "dog", "sun", "ice"]
    synonyms = ["crimson", "hound", "star", "frost"]
    filler_words = [f"word{letter}" for letter in "abcdefgh"]
    texts = [" ".join(rng.choice([synonym] * 4 + filler_words, 12)) for synonym in synonyms * 10]
    Path("cran.all.1400.xml").write_text("".join(f"<text>{text}</text>" for text in texts))
    queries = [f"<title>{word} worda</title>" for word in query_words * 5]
    Path("cran.qry.xml").write_text("".join(queries))
    judgments = [
        (query_index + 1, 0, document_index + 1, 1)
        for query_index, document_index in itertools.product(range(20), range(40))
        if query_index % 4 == document_index % 4
    ]
    np.savetxt("cranqrel.trec.txt", judgments, "%d")
    ndcg = run_example("cdssm.py", "--pretraining-epochs", 1, "--epochs", 12)
    assert ndcg["C-DSSM"] > 0.8
    assert ndcg["BM25"] < 0.5
