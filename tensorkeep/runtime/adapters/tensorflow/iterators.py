"""Keeping code out of the stored state of a `tf.data` iterator.

Where a pipeline's elements are themselves datasets, TensorFlow stores each as a graph, and runs
that graph when the iterator is restored. Only graphs that do nothing but hold values are let by.
"""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.dataset_pb2 import CompressedElement
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto

_GRAPH_MARK = b".is_dataset"  # A key that ends so says that the key before this suffix is a graph.
_SEPARATOR = b"@@"
_INERT = {"Const", "_Retval", "WindowOp", "RangeDataset", "TensorDataset", "TensorSliceDataset"}


def serialize_inert(state: Any) -> Any:
    """A tensor of variants as bytes. Raises `ValueError` if restoring it could run any code."""
    serialized = tf.io.serialize_tensor(state)
    if _GRAPH_MARK not in serialized.numpy():
        return serialized
    try:
        graphs = list(_graphs([_record(part) for part in tf.unstack(tf.reshape(state, [-1]))]))
    except (DecodeError, LookupError, TypeError, ValueError, tf.errors.OpError) as error:
        raise ValueError("an iterator's state holds a graph that cannot be examined") from error
    for graph in graphs:
        others = {node.op for node in graph.node} - _INERT
        if others or graph.library.function:
            raise ValueError(
                "an iterator's state holds a dataset as a graph, whose operations "
                f"({', '.join(sorted(others)) or 'functions'!r:.200}) would run when it is "
                "restored; make each inner dataset in the function that flat_map or interleave "
                "calls, or leave the iterator out"
            )
    return serialized


def _graphs(records: list[Any]) -> Iterator[Any]:
    """A record's metadata is its name and then its keys, which pair up with its tensors."""
    headers = [record.metadata.split(_SEPARATOR) for record in records]
    # With names like these, TensorFlow could pair a key with another tensor than we do.
    if len({header[0] for header in headers}) < len(headers) or any(
        not word or b"@" in word for header in headers for word in header
    ):
        raise ValueError("its names are ambiguous")
    for record, (_, *keys) in zip(records, headers, strict=True):
        if marked := {key.removesuffix(_GRAPH_MARK) for key in keys if key.endswith(_GRAPH_MARK)}:
            for key, tensor in zip(keys, _tensors(record), strict=True):
                if key in marked:
                    yield GraphDef.FromString(tensor.numpy())


def _record(variant: Any) -> Any:
    """What one variant holds. Its bytes follow their length, which is a varint."""
    content = TensorProto.FromString(tf.io.serialize_tensor(variant).numpy()).tensor_content
    start = 1 + next(at for at, byte in enumerate(content) if byte < 0x80)
    return VariantTensorDataProto.FromString(content[start:])


def _tensors(record: Any) -> list[Any]:
    tensors = [tf.io.parse_tensor(t.SerializeToString(), t.dtype) for t in record.tensors]
    if len(tensors) > 1:  # TensorFlow compresses them into one where it can.
        return tensors
    parts = CompressedElement.FromString(_record(tensors[0]).metadata).component_metadata
    return list(
        tf.raw_ops.UncompressElement(
            compressed=tensors[0],
            output_types=[part.dtype for part in parts],
            output_shapes=[None] * len(parts),
        )
    )
