"""Builds the pipelines of a fragment from its plan, inputs first, with the registered operator factories."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from nes_core.plan import Plan, Source, Union
from nes_worker.runtime.fragment_context import FragmentContext
from nes_worker.runtime.metrics import WaitTimer, estimate_row_bytes
from nes_worker.runtime.operator_registry import get_operator_factory
from nes_worker.runtime.pipeline import PipelineSpec
from nes_worker.runtime.tee import Tee


class PipelineBuilder:
    """Builds a fragment's pipelines depth-first. A shared node is built once, and read through a `Tee`."""

    def __init__(self, context: FragmentContext) -> None:
        self._context = context
        self._use_counts: Counter[Plan] = Counter()
        self._tees_by_reuse_id: dict[int | None, list[Tee]] = {}

    def build_pipelines(self, node: Plan) -> list[PipelineSpec]:
        """Returns the pipelines that deliver the output of `node` to its next consumer."""
        use_id = node.use_ids[self._use_counts[node]]
        self._use_counts[node] += 1
        if node.reuse_id in self._tees_by_reuse_id:
            return _assign_snapshot_keys(self._add_branches(node), use_id)

        inputs = []
        for child in node.inputs:  # A comprehension would double the stack depth.
            inputs.append(self.build_pipelines(child))
        if use_id != node.operator_id:
            # A shared source without a tee is opened again, and needs a state key of its own.
            node = replace(node, operator_id=use_id)
        specs = get_operator_factory(node)(node, inputs, self._context)
        if node.reuse_id is not None and not _is_rereadable(node, specs):
            self._tees_by_reuse_id[node.reuse_id] = [self._create_tee(node, spec) for spec in specs]
            specs = self._add_branches(node)
        # The pipelines of a union retain the snapshot keys that its inputs have assigned.
        return specs if isinstance(node, Union) else _assign_snapshot_keys(specs, use_id)

    def _create_tee(self, node: Plan, spec: PipelineSpec) -> Tee:
        capacity = self._context.credit if isinstance(node, Source) else math.inf
        return Tee(spec, self._context.memory_account, estimate_row_bytes(node.schema), capacity)

    def _add_branches(self, node: Plan) -> list[PipelineSpec]:
        return [
            self._context.create_pipeline_spec(tee.add_branch(), tee.output_metrics, WaitTimer())
            for tee in self._tees_by_reuse_id[node.reuse_id]
        ]


def _is_rereadable(node: Plan, specs: list[PipelineSpec]) -> bool:
    """Returns whether `node` is a `Source` with a bounded pipeline in `specs`, such as a file.

    Each consumer can open such a source separately, and read it at its own rate.
    """
    return isinstance(node, Source) and not all(spec.source.is_unbounded for spec in specs)


def _assign_snapshot_keys(specs: list[PipelineSpec], use_id: int) -> list[PipelineSpec]:
    """Returns `specs`, each with a `snapshot_key` derived from `use_id` and its position in `specs`.

    The key syntax is part of checkpoint format 1.
    """
    return [
        replace(spec, snapshot_key=f"{use_id}: {number} of {len(specs)}")
        for number, spec in enumerate(specs, 1)
    ]
