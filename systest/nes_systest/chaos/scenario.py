"""Generates the topology, query, settings and faults of a chaos round from one seed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from nes_core.errors import Code, NesError
from nes_core.topology import Topology, WorkerSpec
from nes_systest.chaos.faults import (
    DATA_LINK_FAULTS,
    SHORT_TIMEOUT_SECONDS,
    TRANSIENT_FAULTS,
    Fault,
    FaultKind,
    PoisonPill,
)
from nes_systest.chaos.queries import COLUMNS, generate_query
from nes_systest.chaos.sources import ROW_COUNT, STEP_MS, Source, quote_string
from nes_systest.distributed import Layout, failing_where
from nestream.session import Session

WORKERS = tuple(f"worker-{number}:8080" for number in range(1, 6))
OUTPUT_FILE_NAME = "result.csv"
_LONG_TIMEOUT_SECONDS = 5.0
_FILE_POISON_PILLS = (PoisonPill.SKIPPED_RECORD, PoisonPill.MALFORMED_RECORD)
_CREDIT_SETTING = "worker.network.max_unacknowledged_bytes"


@dataclass(frozen=True)
class Scenario:
    seed: int
    topology: Topology
    sources: tuple[Source, ...]
    query: str
    settings: Mapping[str, str]
    latency_seconds: float
    """The latency that is added to each data link."""
    checkpoint_interval_ms: int | None
    limit_fraction: float | None = None
    """The LIMIT as a fraction of the query's unlimited row count, or None for no LIMIT."""
    poison_pill: PoisonPill | None = None
    poison_pill_row: int = 0
    faults: tuple[Fault, ...] = ()

    @property
    def may_fail(self) -> bool:
        """Whether the query may fail, because `faults` has a non-transient fault and checkpoints are off."""
        return not self.checkpoint_interval_ms and any(
            fault.kind not in TRANSIENT_FAULTS for fault in self.faults
        )

    @property
    def poison_pill_error(self) -> Code | None:
        return self.poison_pill.value if self.poison_pill else None

    @property
    def allowed_errors(self) -> set[Code]:
        errors = {self.poison_pill_error} if self.poison_pill_error else set()
        if self.may_fail:
            errors.add(Code.DistributedFailure)
        return errors

    def write_inputs(self, directory: Path, *, with_poison_pill: bool) -> None:
        has_malformed_record = with_poison_pill and self.poison_pill in _FILE_POISON_PILLS
        for source in self.sources:
            source.write_file(directory, self.poison_pill_row if has_malformed_record else None)

    def build_script(
        self, directory: Path, hosts: Mapping[str, str], *, with_faults: bool, limit: int | None = None
    ) -> str:
        """Returns the SQL script of this scenario, with its input and output files in `directory`.

        `hosts` maps worker names to addresses. `limit` is the query's LIMIT, or None for no LIMIT. If
        `with_faults` is false, the script has no failing operator and its sources are unthrottled.
        """
        a = "a"
        if with_faults and self.poison_pill is PoisonPill.FAILING_OPERATOR:
            a = f"(SELECT * FROM a WHERE {failing_where(f'ts = {self.poison_pill_row * STEP_MS}')})"
        query = self.query.format(a=a, b="b") + (f" LIMIT {limit}" if limit else "")
        return "\n".join(
            [
                *(f"CREATE LOGICAL SOURCE {stream} ({COLUMNS});" for stream in "ab"),
                *(
                    source.build_declaration(directory, hosts[source.worker], with_faults)
                    for source in self.sources
                ),
                f"{query} INTO File({quote_string(str(directory / OUTPUT_FILE_NAME))} AS SINK.FILE_PATH);",
            ]
        )

    def build_flags(self, directory: Path) -> list[str]:
        """Returns the `nes run` flags for this scenario, with any checkpoints stored under `directory`.

        The network timeout is `SHORT_TIMEOUT_SECONDS` only if its expiry cannot fail the round.
        """
        timeout_seconds = (
            SHORT_TIMEOUT_SECONDS if self.may_fail or self.checkpoint_interval_ms else _LONG_TIMEOUT_SECONDS
        )
        settings = {**self.settings, "worker.network.patience_ms": f"{1000 * timeout_seconds:.0f}"}
        if self.poison_pill is PoisonPill.SKIPPED_RECORD:
            settings["INPUT_FORMATTER.ON_ERROR"] = "SKIP"
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        if self.checkpoint_interval_ms:
            flags += [
                f"--checkpoint-dir={directory / 'checkpoints'}",
                f"--checkpoint-interval={self.checkpoint_interval_ms}ms",
            ]
        return flags

    def __str__(self) -> str:
        workers = (
            f"{name} (max_operators {spec.max_operators}) -> {', '.join(spec.downstream) or 'sink'}"
            for name, spec in self.topology.workers.items()
        )
        checkpoints = f"every {self.checkpoint_interval_ms} ms" if self.checkpoint_interval_ms else "none"
        latency_ms = 1000 * self.latency_seconds
        return "\n".join(
            [
                f"workers: {'; '.join(workers)}",
                f"checkpoints: {checkpoints}; latency: {latency_ms:g} ms; {dict(self.settings)}",
                f"faults: {'; '.join(map(str, self.faults))}",
                *(
                    [f"pill: {self.poison_pill.name} at row {self.poison_pill_row}"]
                    if self.poison_pill
                    else []
                ),
            ]
        )


def create_topology(links: Mapping[str, tuple[str, ...]], capacities: Mapping[str, int | None]) -> Topology:
    """Returns a topology with sources on the first worker in `links`, and the sink on the last.

    `links` maps each worker to its downstream workers. `capacities` maps a worker to its maximum operator
    count, where None or a missing entry means unlimited.
    """
    names = list(links)
    specs = {
        name: WorkerSpec(name, name.replace(":8080", ":9090"), capacities.get(name), links[name])
        for name in names
    }
    return Topology(specs, (names[0],), (names[-1],))


def generate_scenario(seed: int) -> Scenario:
    random = Random(seed)
    while True:
        scenario = _generate_fault_free_scenario(random, seed)
        names = {name: name for name in WORKERS}
        script = scenario.build_script(
            Path(), names, with_faults=True, limit=1 if scenario.limit_fraction else None
        )
        try:
            with Session(scenario.topology) as session:
                layout = Layout.from_script(session, script, names)
        except NesError as error:
            if error.code is not Code.PlacementFailure:
                raise
        else:
            return replace(
                scenario, faults=_generate_faults(random, layout, bool(scenario.checkpoint_interval_ms))
            )


def _generate_fault_free_scenario(random: Random, seed: int) -> Scenario:
    topology, query = _generate_topology(random), generate_query(random)
    sources = _generate_sources(random, list(topology.workers), is_out_of_order="WATERMARK" in query)
    settings = {
        "worker.default_query_execution.operator_buffer_size": str(random.choice((256, 512))),
        "worker.query_engine.number_of_worker_threads": str(random.randint(1, 3)),
        _CREDIT_SETTING: str(random.choice((1, 4096, 1 << 24))),
    }
    latency_seconds = random.choice((0, 0.002, 0.005))
    if not sources[0].is_generator:
        # A file source has no rate limit, so throttle it with minimal credit and added link latency.
        settings[_CREDIT_SETTING], latency_seconds = "1", 0.003
    checkpoint_interval_ms = random.choice((None, None, None, 20, 50, 150))
    scenario = Scenario(seed, topology, sources, query, settings, latency_seconds, checkpoint_interval_ms)
    if (sample := random.random()) < 0.1:
        return replace(scenario, limit_fraction=random.uniform(0.7, 0.95))
    if sample < 0.25:
        poison_pill = (
            PoisonPill.FAILING_OPERATOR if sources[0].is_generator else random.choice(_FILE_POISON_PILLS)
        )
        return replace(
            scenario, poison_pill=poison_pill, poison_pill_row=random.randrange(ROW_COUNT // 2, ROW_COUNT)
        )
    return scenario


def _generate_topology(random: Random) -> Topology:
    """Returns a random acyclic topology in which every worker has a route to the sink worker."""
    names = random.sample(WORKERS, random.randint(2, len(WORKERS)))
    links = {}
    for next_index, name in enumerate(names, 1):
        later_names = names[next_index:]
        links[name] = tuple(random.sample(later_names, min(random.randint(1, 2), len(later_names))))
    return create_topology(links, {name: random.choice((0, 1, 2, 4, None, None)) for name in names})


def _generate_sources(random: Random, workers: list[str], is_out_of_order: bool) -> tuple[Source, ...]:
    """Returns two to four random sources on `workers`, with unordered files if `is_out_of_order`.

    The first source is on `workers[0]`, the most upstream worker, and belongs to the stream `a`, which every
    query reads.
    """
    streams = ["a", "b", *random.choices("ab", k=random.randint(0, 2))]
    return tuple(
        Source(
            stream,
            random.choice(workers) if offset else workers[0],
            offset,
            seed=random.getrandbits(31),
            is_generator=random.random() < 0.55,
            is_out_of_order=is_out_of_order,
        )
        for offset, stream in enumerate(streams)
    )


def _generate_faults(random: Random, layout: Layout, has_checkpoints: bool) -> tuple[Fault, ...]:
    """Returns one to three random faults, each on a worker or a link that `layout` uses.

    If `has_checkpoints` is false, only the last fault can be non-transient.
    """
    weights = dict.fromkeys(TRANSIENT_FAULTS, 2) | {FaultKind.CUT: 6, FaultKind.STALL: 1, FaultKind.OUTAGE: 1}
    weights |= (
        {FaultKind.RESTART: 12, FaultKind.KILL_CLIENT: 6}
        if has_checkpoints
        else {FaultKind.RESTART: 1, FaultKind.LOSS: 1}
    )
    receivers = sorted({receiver for _, receiver in layout.routes})
    faults = []
    for progress in sorted(random.uniform(0.05, 0.7) for _ in range(random.randint(1, 3))):
        (kind,) = random.choices(list(weights), list(weights.values()))
        worker = random.choice(receivers if kind in DATA_LINK_FAULTS else sorted(layout.operators))
        faults.append(Fault(kind, worker, progress, random.uniform(0.02, 0.2)))
        if not has_checkpoints and kind not in TRANSIENT_FAULTS:
            break
    return tuple(faults)
