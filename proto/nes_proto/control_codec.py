"""Converts the values of `nes_core.control` to and from the messages of worker.proto."""

from __future__ import annotations

from nes_core.control import CheckpointConfig, State, TaskDeploymentDescriptor, WorkerStatus
from nes_core.errors import Code, NesError
from nes_core.limits import MAX_PLAN_BYTES
from nes_core.metrics import OperatorMetrics
from nes_core.plan.validation import require_well_formed
from nes_proto import worker_pb2 as pb
from nes_proto.enums import make_enum_decoder
from nes_proto.plan_decoder import decode_fragment, decode_location
from nes_proto.plan_encoder import encode_fragment, encode_location

_decode_state = make_enum_decoder(State, pb.QueryStatus.State.DESCRIPTOR)


def encode_descriptor(descriptor: TaskDeploymentDescriptor) -> pb.DeployRequest:
    """Returns `descriptor` as a protobuf message. Raises error 2008 if its size exceeds `MAX_PLAN_BYTES`."""
    config = descriptor.checkpoint_config
    message = pb.DeployRequest(
        query_id=descriptor.query_id,
        client_id=descriptor.client_id,
        fragments=map(encode_fragment, descriptor.fragments),
        overrides=descriptor.overrides,
        checkpoint_config=pb.CheckpointConfig(**vars(config)) if config else None,
    )
    if (message_bytes := message.ByteSize()) > MAX_PLAN_BYTES:
        raise NesError(
            Code.UnsupportedQuery,
            f"one worker's plan takes {message_bytes:,} bytes, models included; "
            f"the limit is {MAX_PLAN_BYTES:,}",
        )
    return message


def decode_descriptor(message: pb.DeployRequest) -> TaskDeploymentDescriptor:
    """Decodes `message`, and raises error 2002 if it or one of its fragments is malformed."""
    require_well_formed(message.query_id and message.fragments, "it has no query id or no fragment")
    fragments = tuple(map(decode_fragment, message.fragments))
    checkpoint_config = None
    if message.HasField("checkpoint_config"):
        job_id, restore_path = message.checkpoint_config.job_id, message.checkpoint_config.restore_path
        require_well_formed(job_id, "its checkpoint configuration has no job id")
        checkpoint_config = CheckpointConfig(job_id, restore_path or None)
    return TaskDeploymentDescriptor(
        message.query_id, message.client_id, fragments, dict(message.overrides), checkpoint_config
    )


def encode_error(error: NesError) -> pb.Error:
    # A message may quote input that is not UTF-8.
    text = error.message.encode(errors="backslashreplace").decode()
    return pb.Error(
        code=error.code, message=text, position=encode_location(error.position), worker=error.worker
    )


def decode_error(message: pb.Error) -> NesError:
    return NesError(
        Code(message.code), message.message, decode_location(message.position), message.worker or None
    )


def encode_status(status: WorkerStatus) -> pb.QueryStatus:
    return pb.QueryStatus(
        state=pb.QueryStatus.State.Value(status.state.name),
        error=encode_error(status.error) if status.error else None,
        metrics=(pb.OperatorMetrics(**vars(metrics)) for metrics in status.metrics),
    )


def decode_status(message: pb.QueryStatus) -> WorkerStatus:
    return WorkerStatus(
        _decode_state(message.state),
        decode_error(message.error) if message.HasField("error") else None,
        tuple(map(_decode_metrics, message.metrics)),
    )


def _decode_metrics(message: pb.OperatorMetrics) -> OperatorMetrics:
    return OperatorMetrics(
        message.operator,
        dict(sorted(message.counters.items())),
        message.id,
        tuple(message.inputs),
        message.held_by if message.HasField("held_by") else None,
        message.channel if message.HasField("channel") else None,
        message.declared_at,
        message.operator_id if message.HasField("operator_id") else None,
    )
