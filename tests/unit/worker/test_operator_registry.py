from typing import get_args

import pytest

from nes_core import plan
from nes_core.errors import Code, NesError
from nes_core.types import Schema
from nes_worker.runtime.operator_registry import OPERATOR_FACTORIES, get_operator_factory
from nes_worker.runtime.sinks import FragmentRoot

BASE_CLASSES = plan.LeafNode, plan.UnaryNode


def find_node_classes(base_class):
    """Returns the subclasses of `base_class` that nes_core defines, except `BASE_CLASSES`."""
    node_classes = set()
    for subclass in base_class.__subclasses__():
        if subclass.__module__.startswith("nes_core.") and subclass not in BASE_CLASSES:
            node_classes.add(subclass)
        node_classes |= find_node_classes(subclass)
    return node_classes


def test_every_node_class_has_operator_factory_or_is_fragment_root():
    assert find_node_classes(plan.Plan) - set(get_args(FragmentRoot)) == set(OPERATOR_FACTORIES)


def test_node_without_factory_raises_error_with_class_name():
    schema = Schema(())
    with pytest.raises(NesError, match="no operator for a Sink node") as raised:
        get_operator_factory(plan.Sink(plan.Values(schema, ()), schema, None, None))
    assert raised.value.code is Code.CannotDeserialize
