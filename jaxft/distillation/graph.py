"""A student as an ONNX graph, from one input for each column to the final prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from jaxft.data.columns import Column, Target
from jaxft.data.unusual import Ranges
from jaxft.distillation.network import Encoding, Layers
from jaxft.distillation.student import OUTPUT_NAMES, get_input_names
from jaxft.finetuning.decision import Decision
from jaxft.version import VERSION

# Well below the latest versions, so that a service needs no recent runtime.
OPSETS = {"": 18, "ai.onnx.ml": 3}
IR_VERSION = 8
# Below every category's range.
UNSEEN_CODE = -1.0

# The name of a tensor in the graph.
Tensor = str


class _Graph:
    def __init__(self) -> None:
        self.nodes = []
        self.initializers = []
        self.outputs = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Add a node and return its output. An input that is not a name becomes a constant."""
        names = [each if isinstance(each, str) else self._add_constant(each) for each in inputs]
        output = f"jaxft/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_output(self, name: str, tensor: Tensor, dtype: int, *dims: int) -> None:
        self.nodes.append(helper.make_node("Identity", [tensor], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, dtype, ["rows", *dims]))

    def _add_constant(self, value: Any) -> Tensor:
        name = f"jaxft/constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def build_onnx_model(
    columns: Sequence[Column],
    ranges: Ranges,
    encoding: Encoding,
    layers: Layers,
    target: Target,
    head: Decision | tuple[float, float, float],
) -> bytes:
    """Return the serialized model.

    Args:
        columns: The features, each of which is an input of shape (rows,).
        ranges: Outside these, the output `is_unusual` is true.
        encoding: The encoding that `layers` were trained on.
        layers: The dense layers.
        target: Gives the names of the classes.
        head: A classifier's decision rule, or a regression's mean, scale and lower bound.
    """
    graph = _Graph()
    prediction_name, probabilities_name, unusual_name = OUTPUT_NAMES
    inputs, x = _add_inputs(graph, columns)
    hidden = _add_encoding(graph, x, columns, encoding)
    for index, (kernel, bias) in enumerate(layers):
        hidden = graph.add("Relu", hidden) if index else hidden
        hidden = graph.add("Gemm", hidden, kernel, bias)
    if isinstance(head, Decision):
        probabilities = graph.add("Softmax", hidden, axis=1)
        classes = np.array(target.column.levels, object)
        labels = graph.add("Gather", classes, _add_decision(graph, probabilities, head, classes))
        graph.add_output(prediction_name, labels, TensorProto.STRING)
        graph.add_output(probabilities_name, probabilities, TensorProto.FLOAT, len(classes))
    else:
        mean, scale, floor = head
        z_scores = graph.add("Cast", graph.add("Squeeze", hidden, [1]), to=TensorProto.DOUBLE)
        means = graph.add("Add", graph.add("Mul", z_scores, scale), mean)
        graph.add_output(prediction_name, graph.add("Max", means, floor), TensorProto.DOUBLE)
    graph.add_output(unusual_name, _add_range_check(graph, x, ranges), TensorProto.BOOL)
    model = helper.make_model(
        helper.make_graph(graph.nodes, "student", inputs, graph.outputs, graph.initializers),
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
        ir_version=IR_VERSION,
        producer_name="jaxft",
        producer_version=VERSION,
    )
    return model.SerializeToString()


def _add_inputs(graph: _Graph, columns: Sequence[Column]) -> tuple[list, Tensor]:
    """Return the inputs, and their float64 matrix of numbers and category codes."""
    inputs = []
    vectors = []
    for column, name in zip(columns, get_input_names(columns), strict=True):
        vector = name
        if column.kind == "category":
            codes = graph.add(
                "LabelEncoder",
                name,
                domain="ai.onnx.ml",
                keys_strings=["", *map(str, column.levels)],
                values_floats=[np.nan, *map(float, range(len(column.levels)))],
                default_float=UNSEEN_CODE,
            )
            vector = graph.add("Cast", codes, to=TensorProto.DOUBLE)
        dtype = TensorProto.STRING if column.kind == "category" else TensorProto.DOUBLE
        inputs.append(helper.make_tensor_value_info(name, dtype, ["rows"]))
        vectors.append(graph.add("Unsqueeze", vector, [1]))
    return inputs, graph.add("Concat", *vectors, axis=1)


def _add_encoding(
    graph: _Graph, x: Tensor, columns: Sequence[Column], encoding: Encoding
) -> Tensor:
    """The equivalent of `Encoding.apply`, with an unseen category as a missing value."""
    min_values = [0.0 if column.kind == "category" else -np.inf for column in columns]
    # False for NaN.
    is_present = graph.add("GreaterOrEqual", x, min_values)
    filled = graph.add("Where", is_present, x, encoding.fill_values)
    offsets = graph.add("Sub", graph.add("Gather", filled, encoding.indices, axis=1), encoding.lows)
    ramps = graph.add("Clip", graph.add("Div", offsets, encoding.widths), 0.0, 1.0)
    blocks = ramps, graph.add("Not", is_present)
    return graph.add(
        "Concat", *(graph.add("Cast", block, to=TensorProto.FLOAT) for block in blocks), axis=1
    )


def _add_decision(
    graph: _Graph, probabilities: Tensor, decision: Decision, classes: np.ndarray
) -> Tensor:
    """The equivalent of `Decision.predict_classes`."""
    scores = graph.add("Cast", probabilities, to=TensorProto.DOUBLE)
    if decision.threshold is not None:
        is_reached = graph.add("GreaterOrEqual", scores, decision.threshold)
        is_positive = np.arange(len(classes)) == decision.positive_index
        scores = graph.add("Where", is_positive, graph.add("Where", is_reached, 2.0, -1.0), scores)
    return graph.add("ArgMax", scores, axis=1, keepdims=0)


def _add_range_check(graph: _Graph, x: Tensor, ranges: Ranges) -> Tensor:
    is_outside = graph.add(
        "Or", graph.add("Less", x, ranges[:, 0]), graph.add("Greater", x, ranges[:, 1])
    )
    flags = graph.add("Cast", is_outside, to=TensorProto.FLOAT)
    return graph.add("Cast", graph.add("ReduceSum", flags, [1], keepdims=0), to=TensorProto.BOOL)
