"""Generates seeded, time-ordered streams of 10,000 events per second, and writes them to files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
from numpy.typing import NDArray

EventIds: TypeAlias = NDArray[np.int64]
ColumnGenerator: TypeAlias = Callable[[np.random.Generator, EventIds], Mapping[str, Any]]

EPOCH = 1_800_000_000_000
EVENTS_PER_MS = 10
_BATCH_ROWS = 500_000
_BIDS_PER_AUCTION = 15
_POLARS_TYPES = {"INT32": pl.Int32, "INT64": pl.Int64, "FLOAT64": pl.Float64, "VARSIZED": pl.String}
# Each writer has its own defaults for encodings, compression and row group size. pandas uses Arrow.
_PARQUET_WRITERS: Mapping[str, Callable[[pl.DataFrame, Path], object]] = {
    "polars.parquet": lambda frame, path: frame.write_parquet(path),
    "duckdb.parquet": lambda frame, path: duckdb.from_arrow(frame.to_arrow()).write_parquet(str(path)),
    "arrow.parquet": lambda frame, path: pq.write_table(frame.to_arrow(), path),
}


@dataclass(frozen=True)
class Dataset:
    name: str
    columns: Mapping[str, str]
    """The Nestream type of each column, by name. The first column is the event time `ts`."""
    generate_columns: ColumnGenerator
    """A function that returns all columns except `ts`, given a random generator and the event ids."""
    event_stride: int = 1
    """The step between the ids of consecutive events in this dataset. 1 includes every event."""

    @property
    def polars_schema(self) -> pl.Schema:
        return pl.Schema({name: _POLARS_TYPES[data_type] for name, data_type in self.columns.items()})

    def ensure_files(
        self, directory: Path, row_count: int, file_count: int, extension: str = "csv"
    ) -> list[Path]:
        """Returns the paths of `file_count` input files in `directory`, generating all if any is missing.

        The files contain `row_count / event_stride` rows in total, distributed round-robin. `extension` is
        `csv`, `jsonl` or a key of `_PARQUET_WRITERS`.
        """
        paths = [
            directory / f"{self.name}-{row_count}-{file_index + 1}of{file_count}.{extension}"
            for file_index in range(file_count)
        ]
        if not all(path.exists() for path in paths):
            directory.mkdir(parents=True, exist_ok=True)
            temporary_paths = [path.with_suffix(".draft") for path in paths]
            self._write_files(temporary_paths, row_count, extension)
            for temporary_path, path in zip(temporary_paths, paths, strict=True):
                temporary_path.rename(path)
        return paths

    def _write_files(self, paths: list[Path], row_count: int, extension: str) -> None:
        random = np.random.default_rng(list(self.name.encode()))
        frames_by_file: list[list[pl.DataFrame]] = [[] for _ in paths]
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("wb")) for path in paths]
            for start in range(0, row_count, _BATCH_ROWS * self.event_stride):
                event_ids = np.arange(
                    start, min(row_count, start + _BATCH_ROWS * self.event_stride), self.event_stride
                )
                frame = pl.DataFrame(
                    {"ts": EPOCH + event_ids // EVENTS_PER_MS, **self.generate_columns(random, event_ids)}
                )
                for file_index, file in enumerate(files):
                    file_frame = frame.select(list(self.columns)).gather_every(len(files), file_index)
                    if extension == "csv":
                        file_frame.write_csv(file, include_header=False)
                    elif extension == "jsonl":
                        file_frame.write_ndjson(file)
                    else:
                        frames_by_file[file_index].append(file_frame.cast(self.polars_schema))
        for path, frames in zip(paths, frames_by_file, strict=True):
            if frames:
                _PARQUET_WRITERS[extension](pl.concat(frames), path)


def _sample_strings(random: np.random.Generator, choices: list[str], row_count: int) -> pl.Series:
    return pl.Series(choices).gather(random.integers(len(choices), size=row_count))


def _generate_uuids(row_count: int) -> list[str]:
    digits = (np.random.default_rng(row_count).bytes(16 * row_count)).hex()
    hex_ids = (digits[offset : offset + 32] for offset in range(0, len(digits), 32))
    return [
        f"{hex_id[:8]}-{hex_id[8:12]}-{hex_id[12:16]}-{hex_id[16:20]}-{hex_id[20:]}" for hex_id in hex_ids
    ]


def _generate_bids(random: np.random.Generator, event_ids: EventIds) -> Mapping[str, Any]:
    """Returns the columns of one bid for each of `event_ids`.

    As in Nexmark, half of the bids reference a hot auction, and half one of the 100 most recent auctions.
    """
    row_count, newest = len(event_ids), event_ids // _BIDS_PER_AUCTION
    recent = np.maximum(newest - random.integers(100, size=row_count), 0)
    return {
        "auction": 1000 + np.where(random.random(row_count) < 0.5, newest // 100 * 100, recent),
        "bidder": random.integers(1000, 400_000, row_count),
        "price": np.round(10 ** random.uniform(0, 5, row_count), 2),
        "channel": random.integers(10_000, size=row_count),
    }


def _generate_auctions(random: np.random.Generator, event_ids: EventIds) -> Mapping[str, Any]:
    row_count = len(event_ids)
    return {
        "id": 1000 + event_ids // _BIDS_PER_AUCTION,
        "reserve": random.integers(100, 1_000_000, row_count),
        "seller": random.integers(1000, 400_000, row_count),
        "category": random.integers(10, 15, row_count),
    }


def _generate_readings(random: np.random.Generator, event_ids: EventIds) -> Mapping[str, Any]:
    row_count = len(event_ids)
    return {
        "sensor": random.integers(10_000, size=row_count),
        "device": random.integers(1_000_000, size=row_count),
        "page": random.zipf(1.2, row_count) % 1_000_003,
        "amount": random.integers(-100, 1000, row_count),
        "temperature": np.round(random.normal(15, 12, row_count), 2),
    }


def _generate_clicks(random: np.random.Generator, event_ids: EventIds) -> Mapping[str, Any]:
    row_count = len(event_ids)
    limits = {
        "user_id": 10**6,
        "page_id": 10**6,
        "campaign": 10_000,
        "ad_type": 5,
        "event_type": 3,
        "ip": 2**32,
    }
    return {name: random.integers(limit, size=row_count) for name, limit in limits.items()}


def _generate_text_clicks(random: np.random.Generator, event_ids: EventIds) -> Mapping[str, Any]:
    choices = {
        "user_id": _generate_uuids(100_000),
        "page_id": _generate_uuids(50_000),
        "campaign": _generate_uuids(10_000),
        "ad_type": ["banner", "modal", "sponsored-search", "mail", "mobile"],
        "event_type": ["view", "click", "purchase"],
        "ip": [f"10.0.{index >> 8}.{index & 255}" for index in range(4096)],
    }
    return {name: _sample_strings(random, values, len(event_ids)) for name, values in choices.items()}


def _generate_positions(random: np.random.Generator, event_ids: EventIds) -> Mapping[str, Any]:
    limits = {"vehicle": 30_000, "speed": 80, "highway": 4, "lane": 5, "direction": 2, "place": 528_000}
    return {name: random.integers(limit, size=len(event_ids)) for name, limit in limits.items()}


def _generate_tickets(random: np.random.Generator, event_ids: EventIds) -> Mapping[str, Any]:
    row_count = len(event_ids)
    notes = ["ok", 'said "later"', "valve 7, left open", "no answer", "checked, cleaned, and replaced"]
    columns = {
        "site": _sample_strings(
            random, [f"Plant {index // 10}, hall {index % 10}" for index in range(500)], row_count
        ),
        "note": _sample_strings(random, notes, row_count),
        "delay": pl.Series(random.integers(600, size=row_count)),
        "cost": pl.Series(np.round(random.uniform(0, 500, row_count), 2)),
    }
    return {
        name: values.set(pl.Series(random.random(row_count) < 0.1), None) for name, values in columns.items()
    }


def _generate_trips(random: np.random.Generator, event_ids: EventIds) -> Mapping[str, Any]:
    row_count = len(event_ids)
    cars = np.random.default_rng(0).integers(10**11, 10**11 + 10**9, 4000)
    return {
        "car": random.choice(cars, row_count),
        "depot": _sample_strings(
            random, [f"region-{index}/depot {index * 37 % 101}" for index in range(300)], row_count
        ),
        "state": _sample_strings(random, ["idle", "driving", "charging", "fault"], row_count),
        "lat": np.round(random.uniform(-60, 60, row_count), 6),
        "lon": np.round(random.uniform(-180, 180, row_count), 6),
        "kmh": random.integers(140, size=row_count),
        "kwh": np.round(random.uniform(0, 90, row_count), 3),
    }


def _make_columns(data_type: str, names: str, **others: str) -> dict[str, str]:
    return {"ts": "INT64", **dict.fromkeys(names.split(), data_type), **others}


_CLICK_COLUMNS = "user_id page_id campaign ad_type event_type ip"
BIDS = Dataset(
    "bids", _make_columns("INT64", "auction bidder", price="FLOAT64", channel="INT32"), _generate_bids
)
AUCTIONS = Dataset(
    "auctions", _make_columns("INT64", "id reserve seller category"), _generate_auctions, _BIDS_PER_AUCTION
)
READINGS = Dataset(
    "readings", _make_columns("INT32", "sensor device page amount", temperature="FLOAT64"), _generate_readings
)
CLICKS = Dataset("clicks", _make_columns("INT64", _CLICK_COLUMNS), _generate_clicks)
TEXT_CLICKS = Dataset("text_clicks", _make_columns("VARSIZED", _CLICK_COLUMNS), _generate_text_clicks)
POSITIONS = Dataset(
    "positions", _make_columns("INT32", "vehicle speed highway lane direction place"), _generate_positions
)
TICKETS = Dataset(
    "tickets", _make_columns("VARSIZED", "site note", delay="INT32", cost="FLOAT64"), _generate_tickets
)
TRIPS = Dataset(
    "trips",
    _make_columns("FLOAT64", "lat lon kwh", car="INT64", depot="VARSIZED", state="VARSIZED", kmh="INT32"),
    _generate_trips,
)
