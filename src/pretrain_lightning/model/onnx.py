"""ONNX serialisation. Graphs are verified in onnxruntime before they are written."""

import copy
import logging
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pretrain_lightning.data.table.categories import normalize_category
from pretrain_lightning.data.table.cells import add_boolean_aliases
from pretrain_lightning.data.table.numerals import MISSING_MARKERS
from pretrain_lightning.data.table.preprocessor import RARE_CATEGORY, TablePreprocessor
from pretrain_lightning.errors import InputError
from pretrain_lightning.process_state import override_log_level

TABLE_INPUTS = (
    "numbers as float64 with NaN for a missing value, durations as seconds, "
    "dates as seconds since 1970, categories as text"
)

_NAME_PREFIX = "pretrain_lightning/"  # Prevents collisions of internal names with column names.


def serialize_tensor_model(sequential: nn.Sequential, example: Tensor, metadata_json: str) -> bytes:
    """Return an ONNX model with one input tensor, traced on the batch `example`."""
    model = _export_model(sequential, example, metadata_json)
    test_batch = example[:7]  # A different batch size verifies the dynamic dimension.
    return _serialize_and_verify(model, {"inputs": test_batch.numpy()}, sequential(test_batch))


def serialize_table_model(
    sequential: nn.Sequential, preprocessor: TablePreprocessor, metadata_json: str
) -> bytes:
    """Return an ONNX model with one input per column of `preprocessor`, named like the column."""
    table = preprocessor.decode(np.random.default_rng(0).normal(size=(16, preprocessor.width)))
    feeds = {}
    columns = []
    for name in (*preprocessor.numeric_columns, *preprocessor.categories):
        if name in preprocessor.categories:
            feeds[name] = table[name].fillna("").to_numpy(object)
            columns.append(feeds[name][:, None] == np.array(preprocessor.categories[name], object))
        else:
            is_date = name in preprocessor.dates
            values = table[name].to_numpy("datetime64[s]") if is_date else table[name]
            feeds[name] = np.array(values, np.float64)
            feeds[name][0] = np.nan
            columns.append(feeds[name][:, None])
    example = torch.from_numpy(np.hstack(columns).astype(np.float64))
    model = _export_model(sequential, example, metadata_json)
    _prepend_column_inputs(model, preprocessor)
    return _serialize_and_verify(model, feeds, sequential(example))


def _export_model(sequential: nn.Sequential, example: Tensor, metadata_json: str) -> Any:
    """Return the ModelProto of `sequential`, with a dynamic batch dimension."""
    try:
        import onnxruntime  # noqa: F401 - required by _serialize_and_verify
        import onnxscript  # noqa: F401 - required by torch.onnx.export
    except ImportError:
        raise InputError(
            "ONNX export needs more packages: pip install onnxscript onnxruntime. If pip finds "
            "no onnxruntime for your Python, use Python 3.14."
        ) from None
    with (
        warnings.catch_warnings(),
        override_log_level(logging.getLogger("torch.onnx"), logging.ERROR),
    ):
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            sequential,
            (example,),
            input_names=["inputs"],
            output_names=["outputs"],
            dynamic_shapes=({0: torch.export.Dim("rows")},),
            dynamo=True,
            opset_version=20,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["pretrain_lightning"] = metadata_json
    return program.model_proto


def _prepend_column_inputs(model: Any, preprocessor: TablePreprocessor) -> None:
    """Replace the input of `model` with per-column inputs, and nodes that encode and join them."""
    from onnx import TensorProto, compose, helper, numpy_helper

    has_name_collision = "outputs" in preprocessor.columns
    graph = compose.add_prefix_graph(
        model.graph, _NAME_PREFIX, rename_outputs=has_name_collision, inplace=True
    )
    nodes: list[Any] = []

    def add_node(op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node and return its output's name. Arrays in `inputs` become constants."""
        input_names = [
            x if isinstance(x, str) else add_node("Constant", value=numpy_helper.from_array(x))
            for x in inputs
        ]
        output_name = f"{_NAME_PREFIX}column{len(nodes)}"
        nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def add_strip_nodes(input_name: str) -> str:
        """Append nodes that strip outer whitespace, and return their output's name."""
        # With maxsplit=0, StringSplit returns one stripped token, or none for a blank string.
        tokens = add_node("StringSplit", input_name, maxsplit=0)
        nodes[-1].output.append(f"{tokens}/counts")
        padding_shape = add_node("Concat", add_node("Shape", input_name), np.array([1]), axis=0)
        padding = add_node("Expand", np.array([""], object), padding_shape)
        padded_tokens = add_node("Concat", tokens, padding, axis=1)
        return add_node("Gather", padded_tokens, np.array(0), axis=1)

    encoded_columns = [
        add_node("Unsqueeze", name, np.array([1])) for name in preprocessor.numeric_columns
    ]
    for name, categories in preprocessor.categories.items():
        spellings = _list_category_spellings(preprocessor, name)
        normalized_spellings = [normalize_category(spelling) or "?" for spelling in spellings]
        spelling_indices = preprocessor.get_category_indices(name, normalized_spellings)[:-1]
        default_index = categories.index(RARE_CATEGORY) if RARE_CATEGORY in categories else -1
        category_indices = add_node(
            "LabelEncoder",
            add_strip_nodes(name),
            domain="ai.onnx.ml",
            keys_strings=spellings,
            values_int64s=spelling_indices.tolist(),
            default_int64=default_index,
        )
        index_column = add_node("Unsqueeze", category_indices, np.array([1]))
        one_hot = add_node("Equal", index_column, np.arange(len(categories)))
        encoded_columns.append(add_node("Cast", one_hot, to=TensorProto.DOUBLE))
    nodes.append(helper.make_node("Concat", encoded_columns, [graph.input.pop().name], axis=1))
    nodes += map(copy.deepcopy, graph.node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    for name in preprocessor.columns:
        dtype = TensorProto.STRING if name in preprocessor.categories else TensorProto.DOUBLE
        graph.input.append(helper.make_tensor_value_info(name, dtype, ["rows"]))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))


def _list_category_spellings(preprocessor: TablePreprocessor, column_name: str) -> list[str]:
    """Return the sorted strings that the graph recognises in the column `column_name`."""
    categories = preprocessor.categories[column_name]
    spellings = {*categories, *preprocessor.spellings.get(column_name, ()), *MISSING_MARKERS, ""}
    spellings |= add_boolean_aliases(dict.fromkeys(categories, 0)).keys()
    spellings |= {f"{text}.0" for text in spellings if text.isdigit()} - {*categories}
    return sorted({variant for text in spellings for variant in (text, text.upper(), text.title())})


def _serialize_and_verify(model: Any, feeds: dict[str, np.ndarray], expected: Tensor) -> bytes:
    """Serialise `model`. Raise InputError unless onnxruntime computes `expected` from `feeds`."""
    import onnxruntime

    content = model.SerializeToString()
    (actual,) = onnxruntime.InferenceSession(content).run(None, feeds)
    if not np.allclose(actual, expected.numpy(), atol=1e-2 * float(expected.abs().max())):
        raise InputError("onnxruntime does not reproduce this model. Export it as .pt instead.")
    return content
