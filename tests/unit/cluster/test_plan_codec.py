import dataclasses
import runpy
from collections.abc import Mapping
from pathlib import Path

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from nes_core import plan
from nes_core.control import State, TaskDeploymentDescriptor, WorkerStatus
from nes_core.errors import Code, NesError, SourceLocation
from nes_core.expressions import Call, Column, Literal
from nes_core.limits import MAX_PLAN_BYTES, MAX_PLAN_DEPTH
from nes_core.metrics import OperatorMetrics
from nes_core.types import DataType, Field, Schema
from nes_core.windows import Window
from nes_proto import plan_pb2, worker_pb2
from nes_proto.control_codec import decode_descriptor, decode_status, encode_descriptor, encode_status
from nes_proto.plan_decoder import decode_fragment
from nes_proto.plan_encoder import encode_fragment
from nes_proto.plan_mapping import NodeMapping

PROTO_DIRECTORY = Path(__file__).parents[3] / "proto"

T, U, X = Field("T", DataType.UINT64, False), Field("U", DataType.INT64), Field("x y.z", DataType.FLOAT32)
LEAF = plan.ExchangeSource(Schema((T, X)), 3, "a:1", is_unbounded=True)
TRUE = Literal(True, DataType.BOOLEAN)
WINDOW = Window(10, 5, 2)


SHARED = plan.Aggregate(LEAF, WINDOW, "T", (), (), operator_id=4, duplicate_ids=(6,))


def make_fragment(node):
    return plan.ExchangeSink(node, 7, "b:1", "b:2")


def serialize_fragments(*roots):
    return encode_descriptor(
        TaskDeploymentDescriptor("query", "client", roots, {"key": "value"})
    ).SerializeToString()


def round_trip_fragments(*roots):
    return decode_descriptor(worker_pb2.DeployRequest.FromString(serialize_fragments(*roots))).fragments


def to_comparable(value):
    """Converts `value` to a form with structural equality, omitting the decoder-assigned `operator_id`.

    `==` on `value` is unsuitable: plan nodes compare by identity, `True == 1`, and `-0.0 == 0.0`.
    """
    if dataclasses.is_dataclass(value):
        return type(value), [
            to_comparable(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if field.name != "operator_id"
        ]
    if isinstance(value, tuple):
        return [to_comparable(item) for item in value]
    return value if isinstance(value, Mapping) else repr(value)


def make_fragments_with_every_operator():
    config = plan.ConnectorConfig("FILE", {"SOURCE.FILE_PATH": "é.csv"}, "a:1", SourceLocation("q.sql", 2, 3))
    source = plan.Source(Schema((T, X)), "S", (config,), 9, (X.name,), has_downstream_assigner=True)
    left = plan.AssignWatermark(plan.Union((source, LEAF, plan.Limit(LEAF, 0))), "T", WINDOW)
    right = plan.AssignIngestionTime(
        plan.Values(Schema((U,)), ((Literal(-1, U.type),), (Literal(None, U.type),))), WINDOW
    )
    keys = ((Column.from_field(T), Column.from_field(U)),)
    node = plan.Join(left, right, plan.JoinKind.FULL, TRUE, WINDOW, "T", right.time_column, keys)
    calls = [
        plan.AggregateCall(function, X, Field(function.name, X.type)) for function in plan.AggregateFunction
    ]
    node = plan.Aggregate(node, WINDOW, "T", ("U",), (*calls, plan.AggregateCall(calls[0].function, None, T)))
    node = plan.Infer(plan.Filter(node, TRUE), plan.Model("M", b"\0\xff", Schema((U,)), Schema((X,))))
    node = plan.Project(node, (plan.NamedExpression("T", Column.from_field(T)),))
    partial_aggregate = plan.Aggregate(LEAF, WINDOW, "T", (), (), plan.AggregateMode.PARTIAL)
    return (
        plan.Sink(node, Schema((T,)), "K", plan.ConnectorConfig("VOID")),
        plan.Sink(LEAF, Schema((X,)), None, None),
        make_fragment(partial_aggregate),
    )


def test_round_trip_preserves_every_operator():
    roots = make_fragments_with_every_operator()
    node_names = {type(node).__name__ for root in roots for node in root.iter_nodes()}
    assert node_names == {
        field.message_type.name for field in plan_pb2.Operator.DESCRIPTOR.oneofs_by_name["kind"].fields
    }
    assert to_comparable(round_trip_fragments(*roots)) == to_comparable(roots)


def test_round_trip_preserves_sharing_and_operator_ids():
    (root,) = round_trip_fragments(make_fragment(plan.Union((SHARED, SHARED), operator_id=7)))
    first_use, second_use = root.input.branches
    assert first_use is second_use
    assert (first_use.use_ids, root.input.operator_id) == ((4, 6), 7)


def test_decoder_defaults_operator_id_to_postorder_index():
    (root,) = round_trip_fragments(make_fragment(plan.Union((LEAF, plan.Limit(LEAF, 1)))))
    assert [node.operator_id for node in root.iter_nodes()] == [4, 3, 0, 2, 1]


@pytest.mark.parametrize("reused_index", [0, 2, 99], ids=["unshared", "itself", "out of range"])
def test_decoder_rejects_invalid_reused_index(reused_index):
    message = encode_fragment(make_fragment(plan.Union((SHARED, SHARED))))
    message.operators[2].reused_index = reused_index
    with pytest.raises(NesError, match=f"operator 2 reuses operator {reused_index},"):
        decode_fragment(message)


def test_mapping_rejects_field_missing_from_message():
    @dataclasses.dataclass(frozen=True, eq=False)
    class LimitWithOffset(plan.Limit):
        offset: int = 0

    with pytest.raises(TypeError, match=r"nestream\.Limit and its dataclass differ in: offset"):
        NodeMapping(LimitWithOffset, plan_pb2.Limit.DESCRIPTOR)


def generate_literals(data_type):
    if data_type.is_integer:
        values = st.integers(*data_type.value_range)
    else:
        values = st.floats() if data_type.is_float else st.binary() if data_type.is_string else st.booleans()
    return st.builds(Literal, st.none() | values, st.just(data_type))


TYPES = st.sampled_from(DataType)
EXPRESSIONS = st.recursive(
    TYPES.flatmap(generate_literals) | st.sampled_from([Column.from_field(T), Column.from_field(X)]),
    lambda inner: st.builds(
        Call, st.text(max_size=3), st.lists(inner, max_size=4).map(tuple), TYPES, st.booleans()
    ),
    max_leaves=15,
)


@given(EXPRESSIONS)
def test_round_trip_preserves_expression(expr):
    (root,) = round_trip_fragments(make_fragment(plan.Project(LEAF, (plan.NamedExpression("e", expr),))))
    assert to_comparable(root.input.items[0].expr) == to_comparable(expr)


def make_nested_fragment(operator_count, call_count):
    node, predicate = LEAF, TRUE
    for _ in range(call_count - 1):
        predicate = Call("NOT", (predicate,), DataType.BOOLEAN, False)
    node = plan.Filter(node, predicate)
    for _ in range(operator_count - 3):
        node = plan.Limit(node, 1)
    return make_fragment(node)


def test_round_trip_preserves_plan_deeper_than_protobuf_nesting_limit():
    root = make_nested_fragment(MAX_PLAN_DEPTH, MAX_PLAN_DEPTH)
    assert len(list(round_trip_fragments(root)[0].iter_nodes())) == MAX_PLAN_DEPTH


def make_grouped_source(*fields):
    return plan.Source(Schema(fields), None, (plan.ConnectorConfig("FILE"),), reader_group_id=0)


def make_projection_fragment(expr):
    return make_fragment(plan.Project(LEAF, (plan.NamedExpression("e", expr),)))


@pytest.mark.parametrize(
    ("root", "reason"),
    [
        (make_nested_fragment(MAX_PLAN_DEPTH + 1, 1), "nested more than"),
        (make_nested_fragment(3, 20_000), "nested more than"),
        (LEAF, "root"),
        (make_fragment(make_fragment(LEAF)), "root"),
        (make_projection_fragment(Column.from_field(U)), 'no INT64 column "U"'),
        (make_projection_fragment(Column("T", DataType.INT8, False)), 'no INT8 column "T"'),
        (make_projection_fragment(Literal(300, DataType.UINT8)), "does not fit"),
        (make_projection_fragment(Literal(b"x", DataType.INT8)), "does not fit"),
        (make_fragment(plan.Filter(LEAF, Column.from_field(T))), "not BOOLEAN"),
        (make_fragment(plan.Project(LEAF, ())), "no columns"),
        (make_fragment(plan.Union(())), "no branches"),
        (make_fragment(plan.AssignWatermark(LEAF, X.name, WINDOW)), "not an integer column"),
        (make_fragment(plan.AssignWatermark(LEAF, "T", Window(10, 0))), "out of range"),
        (make_fragment(plan.Aggregate(LEAF, WINDOW, "T", ("U",), ())), "grouping key"),
        (make_fragment(plan.Join(LEAF, LEAF, plan.JoinKind.INNER, TRUE, WINDOW, "T", "T")), "share a column"),
        (make_fragment(plan.Values(Schema((U,)), ((TRUE,),))), "differs from its columns"),
        (make_fragment(plan.Source(LEAF.schema, None, ())), "0 connectors"),
        (
            make_fragment(plan.Infer(LEAF, plan.Model("M", b"", Schema((U,)), Schema(())))),
            'no INT64 column "U"',
        ),
        (make_fragment(SHARED), "1 consumers; expected 2"),
        (make_fragment(plan.Union((plan.Union((LEAF,), duplicate_ids=(6,)),) * 2)), "Union cannot be shared"),
        (make_fragment(plan.Union((SHARED, SHARED, *[dataclasses.replace(SHARED)] * 2))), "reuse id 4"),
        (make_fragment(plan.Union((make_grouped_source(T), make_grouped_source(T, X)))), "reuse id 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decoder_rejects_malformed_plan(root, reason):
    with pytest.raises(NesError, match=reason) as raised:
        round_trip_fragments(root)
    assert raised.value.code is Code.CannotDeserialize


def test_corrupted_byte_yields_plan_or_deserialization_error():
    serialized, rejection_count = serialize_fragments(*make_fragments_with_every_operator()), 0
    for index, byte in enumerate(serialized):
        try:
            corrupted = serialized[:index] + bytes([byte ^ 1 << index % 5]) + serialized[index + 1 :]
            decode_descriptor(worker_pb2.DeployRequest.FromString(corrupted))
        except DecodeError:
            continue
        except NesError as error:
            assert error.code is Code.CannotDeserialize
            rejection_count += 1
    assert rejection_count > 100


def test_encoder_rejects_oversized_plan():
    model = plan.Model("M", bytes(MAX_PLAN_BYTES), Schema((X,)), Schema((U,)))
    with pytest.raises(NesError, match=f"the limit is {MAX_PLAN_BYTES:,}"):
        serialize_fragments(make_fragment(plan.Infer(LEAF, model)))


def test_status_round_trip_preserves_error_and_metrics():
    error = NesError(Code.FormattingError, "bad \udcff", SourceLocation("a.csv", 3, 4), "a:1")
    metrics = (OperatorMetrics("SOURCE", {"rows_out": 1 << 40, "watermark": -1}),)
    status = decode_status(encode_status(WorkerStatus(State.FAILED, error, metrics)))
    assert (status.state, status.metrics) == (State.FAILED, metrics)
    assert str(status.error) == r"a.csv:3:4: error 4003 (FormattingError) on a:1: bad \udcff"


def test_committed_stubs_match_generated_stubs(tmp_path):
    runpy.run_path(PROTO_DIRECTORY / "generate.py")["generate_stubs"](tmp_path)
    generated, committed = (
        {file.name: file.read_text() for file in (directory / "nes_proto").glob("*_pb2*")}
        for directory in (tmp_path, PROTO_DIRECTORY)
    )
    assert generated and generated == committed, "run: python proto/generate.py"
