from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from nes_core.plan import Limit
from nes_core.types import DataType, Field, Schema


def test_schema_derivation_does_not_block_other_threads():
    schema, barrier = (
        Schema.from_fields([Field("A", DataType.INT32, nullable=False)]),
        Barrier(2, timeout=30),
    )

    class BarrierInput:
        @property
        def schema(self):
            barrier.wait()
            return schema

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: Limit(BarrierInput(), 1).schema, range(2))) == [schema, schema]
