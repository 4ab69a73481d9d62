"""Errors and notes carry settings and hints as data, and each interface formats them."""

import ast
import json
import multiprocessing
import pickle
import re
import shlex

import numpy as np
import pytest
from cli_helpers import ROOT
from hydra.core.override_parser.overrides_parser import OverridesParser

from pretrain_lightning import DivergenceError, InputError, PretrainedClassifier
from pretrain_lightning.cli.job import _RankError, _report_rank_error, _summarise_error
from pretrain_lightning.estimators.error_messages import format_for_estimator
from pretrain_lightning.messages import Message, NoteKind, Setting, has_kind
from pretrain_lightning.study.runs import RunDirectory

DOTTED_SETTING = re.compile(
    r"(?<![\w/.])(data|finetune|logger|model|objective|recipe|schedule|trainer)"
    r"\.(?!safetensors|onnx)([a-z_]|$)"
)
STORED_KEYS = {"of validation beyond data.val_labels"}


def find_dotted_settings(source):
    """Return the string literals in `source` that name a dotted setting within a sentence."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = []
    for node in nodes:
        if isinstance(node, ast.Constant) and node not in docstrings:
            texts.append(str(node.value))
        elif isinstance(node, ast.JoinedStr | ast.TemplateStr):
            parts = [part.value if isinstance(part, ast.Constant) else "x" for part in node.values]
            texts.append("".join(parts))
    sentences = {text for text in texts if " " in text} - STORED_KEYS
    return [text for text in sentences if DOTTED_SETTING.search(text.removesuffix("."))]


def test_library_messages_do_not_embed_dotted_settings_as_text():
    assert find_dotted_settings('raise InputError(f"Check data.{key} first.")')
    package = ROOT / "src/pretrain_lightning"
    violations = {
        path.relative_to(package).as_posix(): texts
        for path in package.rglob("*.py")
        if path.relative_to(package).parts[0] not in ("cli", "study", "callback")
        if (texts := find_dotted_settings(path.read_text(encoding="utf-8")))
    }
    assert not violations


@pytest.mark.parametrize(
    "value",
    ["regression", [], ["N/A", -1], "Body Mass (g)", "it's", None],
    ids=["identifier", "empty list", "mixed list", "spaces and parentheses", "apostrophe", "null"],
)
def test_override_parses_to_its_value_after_shell_splitting(value):
    (word,) = shlex.split(str(Setting("data.no_label", value)))
    assert OverridesParser.create().parse_override(word).value() == value


def test_pickle_preserves_error_settings_and_hint():
    setting = Setting("data.class_weight", "balanced")
    error = pickle.loads(pickle.dumps(InputError(t"{1234:,} rows.", t"Set {setting}.")))
    assert str(error) == "1,234 rows. Set data.class_weight=balanced."
    assert error.settings == [setting]
    assert error.hint == "Set data.class_weight=balanced."
    assert format_for_estimator(error.message) == "1,234 rows. Set class_weight='balanced'."


def test_pickle_preserves_note_kind():
    note = pickle.loads(pickle.dumps(Message("Text", "(hint)", kind=NoteKind.EXCLUDED_DATA)))
    assert note == "Text (hint)"
    assert has_kind(note, NoteKind.EXCLUDED_DATA)


def test_estimator_omits_or_replaces_hint_for_unsupported_setting():
    hint = t"Set {Setting('data.task', 'regression')}."
    nested = Message("Problem.", hint)
    assert format_for_estimator(Message(t"Row 1: {nested}")) == "Row 1: Problem."
    replaced = Message("Problem.", hint, estimator_hint="Check y.")
    assert format_for_estimator(Message("Row 1.", replaced)) == "Row 1. Problem. Check y."
    assert format_for_estimator(replaced) == "Problem. Check y."


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"finetune": {"lr": -1}}, "finetune={'lr': -1} is invalid"),
        ({"class_weight": {"data.weight": 2}}, "class_weight= names data.weight, but"),
        ({"finetune": {"lr": 1e30}}, "Lower finetune={'lr': ...}, which is 1e+30."),
    ],
    ids=["invalid value", "class named like a setting", "divergence"],
)
def test_estimator_error_names_its_argument(arguments, expected):
    features = np.random.default_rng(0).normal(size=(40, 3))
    estimator = PretrainedClassifier("none", hidden=[4], epochs=3, **arguments)
    with pytest.raises((InputError, DivergenceError), match=re.escape(expected)):
        estimator.fit(features, np.arange(40) % 2)


@pytest.mark.parametrize(
    ("error", "kind"),
    [(DivergenceError("Not finite.\nLower lr."), "divergence"), (InputError("diverged"), "input")],
    ids=["divergence", "input error"],
)
def test_rank_reports_failure_kind_and_full_message(error, kind):
    def run_rank(local_rank):
        raise error

    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender:
        with pytest.raises(type(error)):
            _report_rank_error(run_rank, sender, 0)
        assert _summarise_error(_RankError(*receiver.recv())) == (str(error), kind)


def test_format_3_failure_record_loads_without_failure_kind(tmp_path):
    fields = {"format": 3, "schedule": "ds", "seed": 0, "data": "d", "settings": {}, "error": "E."}
    (tmp_path / "unfinished.json").write_text(json.dumps(fields))
    record = RunDirectory(tmp_path).read_record()
    assert (record.error, record.failure_kind) == ("E.", None)
