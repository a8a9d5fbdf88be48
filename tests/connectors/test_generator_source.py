import math
import random
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.connectors import make_connector_config, open_source, parse_schema, read_bytes

from nes_core.connectors.registry import find_source_class, parse_source_options
from nes_core.errors import NesError
from nes_worker.connectors.generator.source import compute_due_row_count

MAX_RATE = "emit_rate 1e9"


def make_generator_options(fields, stop="ONE", **options):
    return {"generator_schema": fields, "stop_generator_when_sequence_finishes": stop, **options}


def open_generator(fields, stop="ONE", rate=MAX_RATE, **options):
    schema = parse_schema(",".join(f"C{index} VARSIZED" for index in range(fields.count(",") + 1)))
    return open_source(
        "GENERATOR", schema, **make_generator_options(fields, stop, generator_rate_config=rate, **options)
    )


def generate_lines(fields, stop="ONE", **options):
    return read_bytes(open_generator(fields, stop, **options), size=1000).decode().splitlines()


def make_mt19937(seed):
    """Returns a function that generates the next 32-bit integer of the standard library's MT19937.

    The state is initialized from `seed` as by the reference implementation's `init_genrand`.
    """
    state = [seed]
    for index in range(1, 624):
        state.append((1812433253 * (state[-1] ^ state[-1] >> 30) + index) % 2**32)
    generator = random.Random()
    generator.setstate((3, (*state, 624), None))
    return lambda: generator.getrandbits(32)


def test_string_fields_share_one_mt19937_across_batches(tmp_path):
    (tmp_path / "words").write_bytes(b"\xef\xbb\xbfash\r\n\r\nbirch\r\ncedar")
    next_random = make_mt19937(42)
    alphabet = string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/"

    def generate_string(min_length, max_length):
        return "".join(
            alphabet[next_random() % 64]
            for _ in range(min_length + next_random() % (max_length - min_length + 1))
        )

    words = ["ash", "birch", "cedar"]
    expected = [
        f"{generate_string(1, 9000)},{row},{words[next_random() % 3]},{generate_string(2, 2)}"
        for row in range(250)
    ]
    fields = f"RANDOMSTR 1 9000, SEQUENCE UINT8 0 250 1, WORDLIST {tmp_path}/words, RANDOMSTR 2 2"
    assert generate_lines(fields, seed=42) == expected


@pytest.mark.parametrize(
    ("fields", "stop", "expected"),
    [
        ("SEQUENCE INT8 -3 3 2, SEQUENCE INT8 0 3 2", "ALL", ["-3,0", "-1,2", "1,4"]),
        ("SEQUENCE INT8 -3 3 2, SEQUENCE INT8 0 3 2", "ONE", ["-3,0", "-1,2"]),
        ("SEQUENCE INT8 7 9 0, SEQUENCE INT8 0 2 1", "ONE", ["7,0", "7,1"]),
        ("SEQUENCE UINT8 250 255 9, SEQUENCE INT8 0 2 1", "ALL", ["250,0", "255,1"]),
        ("SEQUENCE INT8 5 5 1", "ALL", ["5"]),
        ("SEQUENCE FLOAT64 0 0.4 0.1", "ALL", ["0.0", "0.1", "0.2", "0.3"]),
        ("SEQUENCE FLOAT32 1000000 1000001 0.5", "ALL", ["1000000.0", "1000000.5"]),
        (f"SEQUENCE UINT64 {2**64 - 3} {2**64 - 1} 1", "ALL", [str(2**64 - 3), str(2**64 - 2)]),
        ("RANDOMSTR 1 2", "ALL", []),
    ],
)
def test_sequence_fields_generate_expected_rows(fields, stop, expected):
    assert generate_lines(fields, stop) == expected


def test_distribution_values_depend_only_on_seed():
    fields = "SEQUENCE INT16 0 4000 1, NORMAL_DISTRIBUTION FLOAT64 5 2, NORMAL_DISTRIBUTION UINT8 100 0.25"
    rows = generate_lines(fields, seed=1)
    _, normal, binomial = np.loadtxt(rows, delimiter=",", unpack=True)
    assert (normal.mean(), normal.std(), binomial.mean()) == pytest.approx((5, 2, 25), abs=0.2)
    assert (
        rows
        == generate_lines(fields, seed=1, rate="emit_rate 1e5", flush_interval_ms=1)
        != generate_lines(fields, seed=2)
    )


def test_max_runtime_limits_row_count_to_rate_times_duration():
    assert len(generate_lines("RANDOMSTR 1 1", "NONE", rate="emit_rate 410", max_runtime_ms=50)) == 20


def test_sinus_rate_is_integrated_over_time():
    rate = {"generator_rate_type": "SINUS", "generator_rate_config": "amplitude 100, frequency 2"}
    options = parse_source_options(
        make_connector_config("GENERATOR", "SOURCE", make_generator_options("RANDOMSTR 1 1", **rate))
    )
    assert compute_due_row_count(options, 0, math.pi / 2) == pytest.approx(25 * math.pi + 50)


def test_close_unblocks_read():
    reader = open_generator("RANDOMSTR 1 1", "NONE", rate="emit_rate 0.0001")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(reader.read_into, memoryview(bytearray(10)))
        reader.close()
        assert read.result() == 0


def test_relocate_rewrites_word_list_paths():
    options = make_connector_config(
        "GENERATOR", "SOURCE", make_generator_options("RANDOMSTR 1 2,\nwordlist my words")
    )
    rewritten_options = find_source_class("generator").relocate(options.options, lambda path: f"/a,b/{path}")
    assert (
        parse_source_options(type(options)("GENERATOR", rewritten_options)).fields[1].path == "/a,b/my words"
    )


@pytest.mark.parametrize(
    ("fields", "options", "expected_message"),
    [
        (" ", {}, "at least one field"),
        ("COUNTER 1", {}, "COUNTER is not one of"),
        ("SEQUENCE INT8 0 1", {}, "type start end step"),
        ("SEQUENCE CHAR 0 1 1", {}, "not a numeric type"),
        ("SEQUENCE INT8 0 300 1", {}, "does not fit INT8"),
        ("SEQUENCE FLOAT64 0 inf 1", {}, "inf is not a valid FLOAT64"),
        ("SEQUENCE INT8 5 0 -1", {}, "negative"),
        ("RANDOMSTR 0 3", {}, "0 < min <= max"),
        ("NORMAL_DISTRIBUTION INT8 5 2", {}, "probability"),
        ("WORDLIST absent.txt", {}, "cannot read absent.txt"),
        ("RANDOMSTR 1 1\nRANDOMSTR 1 1", {}, "2 fields, but the source has 1"),
        ("RANDOMSTR 1 1", {"rate": "emit_rate 0"}, "above 0"),
        ("RANDOMSTR 1 1", {"generator_rate_type": "SINUS"}, "amplitude and frequency"),
    ],
)
def test_invalid_generator_option_raises_error(fields, options, expected_message):
    with pytest.raises(NesError, match=f"error 1000.*{expected_message}"):
        open_generator(fields, **options)
