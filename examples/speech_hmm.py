"""DNN-HMM: connected speech recognition on AN4, compared with the GMM-HMM that aligns its frames.

    pip install jiwer kaldi-native-fbank
    python speech_hmm.py AN4_DIRECTORY

The directory contains `wav/` and `etc/`. Every eighth training speaker is held out to select each
system's word penalty. AN4's language model is uniform, so any word may follow any other.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import jiwer
import kaldi_native_fbank as kaldi
import numpy as np
import torch
from scipy.io import wavfile
from sklearn.mixture import GaussianMixture

from pretrain_lightning import PretrainedClassifier

CONTEXT_OFFSETS = np.arange(-12, 13, 3)  # Offsets of a window's frames from its centre frame.
# Number of Gaussians per state, in each alignment iteration.
COMPONENT_COUNTS = (1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 4, 4, 8, 8, 16)
WORD_PENALTIES = (10, 15, 20, 30, 45, 60)
FINETUNE_SETTINGS = {
    "lr": 0.004,
    "weight_decay": 0.1,
    "batch_norm": True,
    "input_dropout": 0.2,
    "dropout": 0.1,
}
SILENCE = "<sil>"


class Utterance(NamedTuple):
    speaker: str
    words: list
    frames: np.ndarray


def compute_mfccs(path):
    """Return 13 coefficients per 10 ms frame, with their first and second differences."""
    sample_rate, waveform = wavfile.read(path)
    options = kaldi.MfccOptions()
    options.frame_opts.samp_freq = sample_rate
    options.frame_opts.dither = 0
    options.use_energy = False
    extractor = kaldi.OnlineMfcc(options)
    extractor.accept_waveform(sample_rate, waveform.tolist())
    frames = [extractor.get_frame(index) for index in range(extractor.num_frames_ready)]
    derivatives = [np.stack(frames)]
    delta_offsets = np.arange(-2, 3)
    for _ in range(2):
        windows = extract_windows(derivatives[-1], delta_offsets)
        derivatives.append(np.einsum("tkf,k->tf", windows, delta_offsets / 10))
    return np.hstack(derivatives).astype(np.float32)


def extract_windows(frames, offsets=CONTEXT_OFFSETS):
    """Return the frames at `offsets` from each frame, with shape (frames, offsets, features)."""
    indices = np.arange(len(frames))[:, None] + offsets
    return frames[indices.clip(0, len(frames) - 1)]


def read_utterances(directory, split):
    """Yield the utterances of `split`, standardised per speaker to reduce speaker variation."""
    file_ids = (directory / f"etc/an4_{split}.fileids").read_text().split()
    transcripts = (directory / f"etc/an4_{split}.transcription").read_text().splitlines()
    recordings_by_speaker = defaultdict(list)
    for file_id, transcript in zip(file_ids, transcripts, strict=True):
        words = re.sub(r"</?s>|\(.*\)", "", transcript).split()
        frames = compute_mfccs(directory / f"wav/{file_id}.wav")
        recordings_by_speaker[Path(file_id).parent.name].append((words, frames))
    for speaker, recordings in recordings_by_speaker.items():
        speaker_frames = np.vstack([frames for _, frames in recordings])
        mean = speaker_frames.mean(0)
        std = speaker_frames.std(0)
        for words, frames in recordings:
            yield Utterance(speaker, words, (frames - mean) / std)


def read_lexicon(directory):
    """Return each word's pronunciations, as chains of 3 states per phone, and the state count."""
    lines = [*(directory / "etc/an4.dic").read_text().splitlines(), f"{SILENCE} SIL"]
    phone_ids = {}
    lexicon = defaultdict(list)
    for word, *phones in map(str.split, lines):
        first_states = [3 * phone_ids.setdefault(phone, len(phone_ids)) for phone in phones]
        chain = [state + offset for state in first_states for offset in range(3)]
        lexicon[word.partition("(")[0]].append(chain)
    return lexicon, 3 * len(phone_ids)


def decode_viterbi(scores, arcs, word_penalty=0.0):
    """Return the words of the best path, and its state in each frame.

    Args:
        scores: Log-likelihoods, with shape (frames, states).
        arcs: Tuples of (word, states, source node, target node). The path leads from node 0 to
            the last node.
        word_penalty: Log-likelihood that is subtracted for each word other than silence.
    """
    words, chains, source_nodes, target_nodes = zip(*arcs, strict=True)
    source_nodes = np.array(source_nodes)
    final_node = max(target_nodes)
    states = np.concatenate(chains)
    last_indices = np.cumsum([len(chain) for chain in chains]) - 1
    first_indices = np.r_[0, last_indices[:-1] + 1]
    arc_penalties = np.where(np.array(words) == SILENCE, 0, word_penalty)
    target_log_mask = np.where(np.arange(final_node + 1)[:, None] == target_nodes, 0, -np.inf)
    path_scores = np.full(len(states), -np.inf)
    node_scores = np.r_[0, [-np.inf] * final_node]
    entry_scores = path_scores.copy()
    backpointers = []
    for frame_scores in scores[:, states]:
        entry_scores[1:] = path_scores[:-1]
        entry_scores[first_indices] = node_scores[source_nodes] - arc_penalties
        is_entered = entry_scores > path_scores
        path_scores = np.maximum(entry_scores, path_scores) + frame_scores
        exit_scores = target_log_mask + path_scores[last_indices]
        node_scores = exit_scores.max(1)
        backpointers.append((is_entered, exit_scores.argmax(1)))

    decoded_words = []
    path = []
    node = final_node
    arc_index = None
    for is_entered, best_arc_indices in reversed(backpointers):
        if arc_index is None:
            arc_index = best_arc_indices[node]
            state_index = last_indices[arc_index]
            if words[arc_index] != SILENCE:
                decoded_words.append(words[arc_index])
        path.append(states[state_index])
        if is_entered[state_index]:
            if state_index == first_indices[arc_index]:
                node = source_nodes[arc_index]
                arc_index = None
            state_index -= 1
    return decoded_words[::-1], np.array(path[::-1])


def build_transcript_arcs(words, lexicon):
    """Return the arcs that force the sequence `words`, with optional silence at every node."""
    arcs = [(SILENCE, lexicon[SILENCE][0], node, node) for node in range(len(words) + 1)]
    for node, word in enumerate(words):
        arcs += [(word, chain, node, node + 1) for chain in lexicon[word]]
    return arcs


def fit_mixtures(frames, states, state_count, max_component_count):
    """Fit one GMM per state, and return a function from frames to per-state log-likelihoods."""
    weights = np.zeros((state_count, max_component_count, 2 * frames.shape[1]), np.float32)
    biases = np.full((state_count, max_component_count), -1e4, np.float32)
    for state in np.flatnonzero(np.bincount(states) > 1):
        state_frames = frames[states == state].astype(float)
        component_count = max(1, min(max_component_count, len(state_frames) // 40))
        mixture = GaussianMixture(
            component_count, covariance_type="diag", reg_covar=0.01, tol=0.02, random_state=0
        ).fit(state_frames)
        means = mixture.means_
        precisions = mixture.precisions_
        weights[state, :component_count] = np.hstack([means * precisions, -precisions / 2])
        log_normalizers = (np.log(precisions) - means**2 * precisions).sum(1) / 2
        biases[state, :component_count] = np.log(mixture.weights_) + log_normalizers
    weight_matrix = weights.reshape(state_count * max_component_count, -1).T

    def score_frames(x):
        component_scores = (np.hstack([x, x * x]) @ weight_matrix).reshape(len(x), *biases.shape)
        return torch.from_numpy(component_scores + biases).logsumexp(2).numpy()

    return score_frames


def train_gmm_hmm(utterances, lexicon, state_count):
    """Alternate fitting and alignment from a flat start. Return the scorer and the frame states."""
    frames = np.vstack([utterance.frames for utterance in utterances])
    alignments = []
    for utterance in utterances:
        chain = np.concatenate([lexicon[word][0] for word in (SILENCE, *utterance.words, SILENCE)])
        frame_count = len(utterance.frames)
        alignments.append(chain[np.arange(frame_count) * len(chain) // frame_count])
    for component_count in COMPONENT_COUNTS:
        states = np.concatenate(alignments)
        score_frames = fit_mixtures(frames, states, state_count, component_count)
        alignments = []
        for utterance in utterances:
            arcs = build_transcript_arcs(utterance.words, lexicon)
            _, alignment = decode_viterbi(score_frames(utterance.frames), arcs)
            alignments.append(alignment)
    return score_frames, np.concatenate(alignments)


def train_network(utterances, states, state_count, schedule, epochs):
    """Return a function from frames to log(posterior / prior), a scaled log-likelihood."""
    network = PretrainedClassifier(
        schedule,
        hidden=(384, 384, 384),
        activation="relu",
        pretrain_epochs=1,
        batch_size=256,
        epochs=epochs,
        finetune=FINETUNE_SETTINGS,
    ).fit(np.concatenate([extract_windows(utterance.frames) for utterance in utterances]), states)
    priors = np.bincount(states)[network.classes_] / len(states)

    def score_frames(x):
        posteriors = network.predict_proba(extract_windows(x))
        scores = np.full((len(x), state_count), -1e4)
        scores[:, network.classes_] = np.log(posteriors / priors + 1e-30)
        return scores

    return score_frames


def compute_word_error_rates(score_frames, lexicon, utterances, word_penalties):
    """Return the word error rate on `utterances` for each of `word_penalties`."""
    loop_arcs = [(word, chain, 0, 0) for word, chains in lexicon.items() for chain in chains]
    references = [" ".join(utterance.words) for utterance in utterances]
    utterance_scores = [score_frames(utterance.frames) for utterance in utterances]
    error_rates = {}
    for penalty in word_penalties:
        hypotheses = [
            " ".join(decode_viterbi(scores, loop_arcs, penalty)[0]) for scores in utterance_scores
        ]
        error_rates[penalty] = jiwer.wer(references, hypotheses)
    return error_rates


def print_word_errors(name, score_frames, lexicon, validation_set, test_set):
    """Print the word error rates for the word penalty that is best on `validation_set`."""
    error_rates = compute_word_error_rates(score_frames, lexicon, validation_set, WORD_PENALTIES)
    penalty = min(error_rates, key=error_rates.get)
    test_error = compute_word_error_rates(score_frames, lexicon, test_set, [penalty])[penalty]
    print(
        f"{name}: validation {error_rates[penalty]:.1%}, test {test_error:.1%} word error",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    lexicon, state_count = read_lexicon(options.directory)
    utterances = list(read_utterances(options.directory, "train"))
    test_set = list(read_utterances(options.directory, "test"))
    validation_speakers = sorted({utterance.speaker for utterance in utterances})[::8]
    train_set = []
    validation_set = []
    for utterance in utterances:
        subset = validation_set if utterance.speaker in validation_speakers else train_set
        subset.append(utterance)

    score_frames, states = train_gmm_hmm(train_set, lexicon, state_count)
    print_word_errors("GMM-HMM", score_frames, lexicon, validation_set, test_set)
    for name, schedule in {"DNN-HMM": "s", "DNN-HMM without pretraining": "none"}.items():
        score_frames = train_network(train_set, states, state_count, schedule, options.epochs)
        print_word_errors(name, score_frames, lexicon, validation_set, test_set)
