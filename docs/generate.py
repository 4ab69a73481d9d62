"""Generates the reference: settings.md from the files in conf/, and api.md from the docstrings.

python docs/generate.py
"""

import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import pretrain_lightning
from pretrain_lightning.cli.commands import build_parser
from pretrain_lightning.presets import CONF_DIRECTORY, read_group
from pretrain_lightning.study.loading import StoredModel
from pretrain_lightning.training.schedule import get_objective_class

DOCS_DIRECTORY = Path(__file__).parent
NOTICE = "<!-- `python docs/generate.py` writes this page. -->"
SETTING_PATTERN = re.compile(r"^(\w+): ([^#\n]*?)(?:  # (.*))?$", re.MULTILINE)
CONFIG_GROUPS = "data", "model", "schedule", "finetune", "likelihood", "trainer", "logger"
LEADING_PRESETS = "table", "auto"  # These presets determine the order of their group's settings.
DOCSTRING_SECTIONS = "Args", "Attributes", "Returns", "Raises", "Example"
MODEL_METHODS = "predict", "suggest", "encode", "score", "sample", "search", "update", "export"
METHODS = {
    "PretrainedClassifier": ("fit", "predict", "predict_proba", "suggest", "score", "save"),
    "PretrainedRegressor": ("fit", "predict", "predict_interval", "suggest", "score", "save"),
    "Pretrainer": ("fit", "transform", "suggest", "save"),
    "Objective": ("loss", "setup"),
    "Stack": ("dense",),
}
TOPICS = {
    "Lightning": ("PretrainCallback", "pretrain"),
    "scikit-learn": (
        "PretrainedClassifier",
        "PretrainedRegressor",
        "Pretrainer",
        "SemiSupervisedKFold",
    ),
    "Studies and stored models": ("sweep", "load"),
}


def format_table(header, rows):
    lines = []
    for row in [header, [":--"] * len(header), *rows]:
        escaped_cells = [cell.replace("|", r"\|") for cell in row]
        lines.append(f"| {' | '.join(escaped_cells)} |")
    return "\n".join(lines)


def capitalize_sentence(text):
    """Capitalise `text`, unless its first word contains non-letters, as code does."""
    first_word = text.split(" ")[0].rstrip(",;")
    return text[:1].upper() + text[1:] if first_word.isalpha() else text


def read_description(path):
    """Return the leading comment of the preset at `path`, as one line."""
    lines = (line for line in path.read_text("utf-8").splitlines() if "@package" not in line)
    comments = re.match(r"(# .*\n)*", "\n".join(lines) + "\n")[0]
    return " ".join(comments.replace("# ", "").split())


def format_presets(group):
    paths = sorted((CONF_DIRECTORY / group).glob("*.yaml"))
    rows = [[f"`{path.stem}`", read_description(path)] for path in paths]
    return format_table([f"`{group}=`", "What it is"], rows)


def format_settings(prefix, paths):
    """Return a table of the settings in `paths`, each from the first preset that comments on it."""
    definitions_by_key = defaultdict(list)
    for path in paths:
        for key, value, comment in SETTING_PATTERN.findall(path.read_text("utf-8")):
            if key not in ("name", "defaults", "title", "baseline", *CONFIG_GROUPS):
                definitions_by_key[key].append((path.stem, value, comment))
    header = ["Setting", "Default", "Meaning"]
    has_preset_column = prefix == "data."
    if has_preset_column:
        header.append("For")
    rows = []
    for key, definitions in definitions_by_key.items():
        commented_values = [(value, comment) for _, value, comment in definitions if comment]
        if not commented_values:
            raise ValueError(f"{prefix}{key} needs a comment in one of its files in conf/.")
        value, comment = commented_values[0]
        default = {"null": "", "???": "needed"}.get(value, f"`{value}`")
        row = [f"`{prefix}{key}`", default, capitalize_sentence(comment)]
        if has_preset_column:
            preset_names = sorted(name for name, _, _ in definitions)
            row.append("all" if len(definitions) == len(paths) else ", ".join(preset_names))
        rows.append(row)
    return format_table(header, rows)


def format_preset_values(preset):
    return ", ".join(f"`{key}={value}`" for key, value in preset.items() if key != "_target_")


def format_objectives():
    presets = read_group("objective")
    names_by_class = defaultdict(list)
    for name in presets:
        names_by_class[get_objective_class(name, presets)].append(name)
    yield format_presets("objective").replace("`objective=`", "Step")
    yield "Every objective takes `epochs`, and these settings of its optimiser:"
    yield parse_docstring(pretrain_lightning.Objective)[1]["Args"]
    for objective_class, names in names_by_class.items():
        description, sections = parse_docstring(objective_class)
        yield f"### {', '.join(f'`{name}`' for name in names)}"
        yield from (description, sections.get("Args"))
        rows = [[f"`{name}`", format_preset_values(presets[name])] for name in names]
        yield format_table(["Preset", "Sets"], rows)


def format_recipes():
    yield "The constants from which `auto` is resolved. A setting that you give wins over them."
    for path in sorted((CONF_DIRECTORY / "recipe").glob("*.yaml")):
        yield from (f"### `recipe.{path.stem}`", read_description(path))
        yield format_settings(f"recipe.{path.stem}.", [path])


def format_settings_page():
    yield from ("# Settings", NOTICE)
    yield (
        "These are the overrides of `pretrain-lightning train`. `group=name` chooses a preset, and "
        "`group.key=value` changes one setting. [Configuration](configuration.md) says what `auto` "
        "means."
    )
    study_row = "| `study` | a timestamp | The study's name. Giving it again continues that study |"
    yield f"{format_settings('', [CONF_DIRECTORY / 'config.yaml'])}\n{study_row}"
    for group in CONFIG_GROUPS:
        paths = sorted(
            (CONF_DIRECTORY / group).glob("*.yaml"),
            key=lambda path: (path.stem not in LEADING_PRESETS, path),
        )
        yield f"## `{group}`"
        yield format_presets(group) if len(paths) > 1 else read_description(paths[0])
        yield format_settings(f"{group}.", paths)
    yield from ("## `objective`", *format_objectives(), "## `recipe`", *format_recipes())
    yield from ("## `experiment`", format_presets("experiment"))


def parse_docstring(symbol):
    """Return the description in the docstring of `symbol`, and its sections as Markdown."""
    title_pattern = rf"^({'|'.join(DOCSTRING_SECTIONS)}):\n"
    description, *parts = re.split(title_pattern, inspect.getdoc(symbol), flags=re.M)
    sections = {
        title: format_section(title, textwrap.dedent(body).strip())
        for title, body in zip(parts[::2], parts[1::2], strict=True)
    }
    return description.strip(), sections


def format_section(title, body):
    if title == "Example":
        return f"```pycon\n{body}\n```"
    if title not in ("Args", "Attributes"):
        return f"**{title}:** {' '.join(body.split())}"
    rows = []
    for entry in re.split(r"\n(?=\S)", body):
        name, description = " ".join(entry.split()).split(": ", 1)
        rows.append([f"`{name}`", description])
    return format_table(["Argument" if title == "Args" else "Attribute", "Meaning"], rows)


def format_signature(name, function):
    """Return the signature without annotations, whose text differs between Python versions."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def format_methods(cls, method_names):
    rows = []
    for name in method_names:
        method = getattr(cls, name)
        description, _ = parse_docstring(method)
        rows.append([f"`{format_signature(name, method)}`", " ".join(description.split())])
    return format_table(["Method", "What it does"], rows)


def format_api_entry(name):
    symbol = getattr(pretrain_lightning, name)
    description, sections = parse_docstring(symbol)
    yield f"### `{name}`"
    if "Args" in sections or name in METHODS:
        signature = textwrap.fill(format_signature(name, symbol), 100, subsequent_indent="    ")
        yield f"```text\n{signature}\n```"
    yield from (description, *sections.values())
    if name in METHODS:
        yield format_methods(symbol, METHODS[name])
    if name == "load":
        yield parse_docstring(StoredModel.__base__)[0].partition("\n\n")[2]
        yield format_methods(StoredModel, (*MODEL_METHODS, "to_sequential"))


def format_commands():
    (subparsers,) = (action for action in build_parser()._actions if action.dest == "command")
    for command in subparsers._choices_actions:
        yield from (f"### `{command.dest}`", f"{capitalize_sentence(command.help)}.")
        rows = []
        for action in subparsers.choices[command.dest]._actions:
            if action.dest != "help":
                flags = ", ".join(action.option_strings) or action.metavar
                rows.append([f"`{flags}`", capitalize_sentence(action.help)])
        yield (
            format_table(["Argument", "Meaning"], rows) if rows else "See [settings](settings.md)."
        )


def format_api_page():
    yield from ("# Python API and commands", NOTICE)
    yield "Every name is imported from `pretrain_lightning`."
    topic_names = [name for names in TOPICS.values() for name in names]
    remaining_names = [name for name in pretrain_lightning.__all__ if name not in topic_names]
    for topic, names in (TOPICS | {"Building blocks": remaining_names}).items():
        yield f"## {topic}"
        for name in names:
            yield from format_api_entry(name)
    yield from ("## Commands", "Each is run as `pretrain-lightning COMMAND`.", *format_commands())


def render_pages():
    """Return the Markdown of each generated page, by path."""
    blocks_by_name = {"settings.md": format_settings_page(), "api.md": format_api_page()}
    return {
        DOCS_DIRECTORY / name: "\n\n".join(filter(None, blocks)) + "\n"
        for name, blocks in blocks_by_name.items()
    }


if __name__ == "__main__":
    for path, content in render_pages().items():
        path.write_text(content, "utf-8")
