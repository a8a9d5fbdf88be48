"""Serializes the optimized plan for a checkpoint, whose state is valid only for the plan that produced it.

Connector options may be secret, so none is saved. A source is saved with only its index among the physical
sources of the query, and gets its `ConnectorConfig` from the query that resumes. The fingerprint guarantees
that this query has the same physical sources in the same order.

Format 1 stores a tree, in which the index of a node is its operator id. Common subplans are saved once per
consumer, and are shared again after loading.
"""

from __future__ import annotations

from dataclasses import replace

from nes_coordinator.optimizer.reuse_common_subplans import reuse_common_subplans
from nes_core.plan import ConnectorConfig, Plan, Sink, Source, assign_operator_ids
from nes_proto import plan_pb2 as pb
from nes_proto.plan_decoder import decode_fragment
from nes_proto.plan_encoder import encode_fragment

_SOURCE_INDEX_KEY = "NUMBER"


def serialize_plan(optimized: Sink, pinned: Sink) -> bytes:
    """Serializes `optimized` without connector options. `pinned` is the same plan before optimization."""
    source_indices = {config: index for index, config in enumerate(_list_source_configs(pinned))}

    def remove_options(node: Plan) -> Plan:
        if not isinstance(node, Source):
            return node
        (config,) = node.configs
        placeholder = ConnectorConfig(config.connector, {_SOURCE_INDEX_KEY: str(source_indices[config])})
        return replace(node, configs=(placeholder,), reader_group_id=None)

    tree = assign_operator_ids(replace(optimized, config=None))
    return encode_fragment(tree.transform_up(remove_options)).SerializeToString()


def deserialize_plan(saved: bytes, pinned: Sink) -> Sink:
    """Deserializes the plan `saved`, and restores its connector configurations from `pinned`."""
    source_configs = _list_source_configs(pinned)

    def restore_options(node: Plan) -> Plan:
        if not isinstance(node, Source):
            return node
        return replace(node, configs=(source_configs[int(node.configs[0].options[_SOURCE_INDEX_KEY])],))

    root = decode_fragment(pb.Fragment.FromString(saved)).transform_up(restore_options)
    assert isinstance(root, Sink)
    return reuse_common_subplans(replace(root, config=pinned.config))


def _list_source_configs(plan: Plan) -> list[ConnectorConfig]:
    return [config for node in plan.iter_nodes() if isinstance(node, Source) for config in node.configs]
