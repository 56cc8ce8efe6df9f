"""Every operator against onnxruntime, on ONNX's own test cases, brought to each opset from 7."""

import collections
import warnings

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import jfuzz
from jfuzz._core import compiling
from jfuzz._frontends.onnx.reading import OPERATORS

REFUSALS = errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented
# Shapes and axes are constants, as in real models. So is every input of these after the first.
WITH_CONSTANTS = "Resize Upsample Dropout CumSum OneHot Range ConstantOfShape".split()


def node_cases():
    """(name, node, inputs) for those of one node on arrays that NumPy knows."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        graph = case.model.graph
        if len(graph.node) != 1 or graph.node[0].op_type not in OPERATORS:
            continue
        inputs, outputs = (
            [numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else a for a in arrays]
            for arrays in case.data_sets[0]
        )
        if all(
            getattr(a, "dtype", np.dtype("O")).char in "?bBhHiIlLefd" for a in (*inputs, *outputs)
        ):
            names = [port.name for port in graph.input]
            yield case.name, graph.node[0], dict(zip(names, map(np.asarray, inputs)))


def in_opset(node, inputs, opset):
    """The node with attributes for the inputs that this opset has as attributes, or None."""
    newest, schema = onnx.defs.get_schema(node.op_type), onnx.defs.get_schema(node.op_type, opset)
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    given = {
        newest.inputs[min(n, len(newest.inputs) - 1)].name: a for n, a in enumerate(node.input)
    }
    names = list(node.input)
    if len(schema.inputs) < len(newest.inputs) or schema.name == "Upsample":
        for role, name in given.items():
            role = {"constant_value": "value", "K": "k"}.get(role, role)
            if name and role in schema.attributes:
                value = inputs[name].tolist()
                if (is_list := "S" == schema.attributes[role].type.name[-1]) and not value:
                    return None
                attributes[role] = value if is_list else inputs[name].item()
            elif name and role not in {formal.name for formal in schema.inputs}:
                return None
        names = [given.get(formal.name, "") for formal in schema.inputs]
    if (schema.name, schema.since_version) == ("Resize", 11):  # Its inputs may only be empty.
        inputs |= {"none": np.zeros(0, np.float32)}
        names = [name or "none" for name in names]
    if node.op_type == "DepthToSpace" and attributes.get("mode") == b"DCR":  # The default.
        del attributes["mode"]
    if attributes.keys() <= schema.attributes.keys():
        return helper.make_node(node.op_type, names, node.output, **attributes)


def model_of(node, inputs, opset, folded):
    """The model and its inputs. If it is `folded`, all inputs of the node are constants."""
    fed, nodes = {}, []
    for place, name in enumerate(node.input):
        if not name:
            continue
        is_setting = node.op_type in WITH_CONSTANTS or inputs[name].dtype.name in ("int32", "int64")
        if folded or (is_setting and place) or node.op_type in ("Range", "ConstantOfShape"):
            value = numpy_helper.from_array(inputs[name])
            nodes.append(helper.make_node("Constant", [], [name], value=value))
        else:
            fed[name] = inputs[name]
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in fed.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([*nodes, node], "g", ports, outputs)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), fed


def in_onnxruntime(model, fed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, fed)
    except (*REFUSALS, errors.RuntimeException):
        return None


def agree(got, expected):
    return all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        and np.allclose(a, b, rtol=2e-3, atol=1e-5, equal_nan=True)
        for a, b in zip(got, expected, strict=True)
    )


@pytest.mark.slow
def test_every_operator_agrees_with_onnxruntime_in_every_opset(tmp_path):
    """Each case runs in each version of its operator, and one of them in every opset."""
    agreeing, wrong, tried = collections.defaultdict(set), [], set()
    for name, newest, inputs in node_cases():
        operator = newest.op_type
        for opset in range(7, onnx.defs.onnx_opset_version() + 1):
            if not onnx.defs.has(operator, opset):
                continue
            version = name, onnx.defs.get_schema(operator, opset).since_version
            is_new = opset not in agreeing[operator]
            if not (is_new or version not in tried) or not (
                node := in_opset(newest, inputs, opset)
            ):
                continue
            folds = is_new and version not in tried
            tried.add(version)
            if (expected := in_onnxruntime(*model_of(node, inputs, opset, False))) is None:
                continue
            for folded in (False, True) if folds else (False,):
                model, fed = model_of(node, inputs, opset, folded)
                onnx.save(model, tmp_path / "model.onnx")
                try:
                    with jax.enable_x64(True):
                        fn, params = jfuzz.load_onnx(tmp_path / "model.onnx")
                        got = [
                            *map(
                                np.asarray,
                                jax.tree.leaves(compiling.jit(fn, compiling.HASTY)(params, fed)),
                            )
                        ]
                except jfuzz.InputError as error:
                    if "not supported" not in str(error) and "empty_set" not in name:
                        wrong.append((name, opset, str(error)))
                    continue
                if agree(got, expected):
                    agreeing[operator].add(opset)
                else:
                    wrong.append((name, opset, folded))
    assert not wrong
    assert {operator for operator, opsets in agreeing.items() if opsets} == OPERATORS.keys()
    assert all({7, 12, 13, 22} <= agreeing[operator] for operator in ("Softmax", "Slice", "LSTM"))
