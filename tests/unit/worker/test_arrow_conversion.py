import numpy as np
import pyarrow as pa
import pytest

from nes_worker.arrow import get_values, to_arrow


@pytest.mark.parametrize("arrow_type", [pa.timestamp("ms"), pa.binary(), pa.float16()], ids=str)
def test_get_values_rejects_unsupported_arrow_type(arrow_type):
    with pytest.raises(TypeError) as exc_info:
        get_values(pa.nulls(1, arrow_type))
    assert str(arrow_type) in str(exc_info.value)


def test_to_arrow_rejects_unsupported_dtype():
    with pytest.raises(TypeError, match="float16"):
        to_arrow(np.ones(3, np.float16))
