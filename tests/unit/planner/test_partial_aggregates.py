"""Executes two-phase aggregations across several workers."""

import pytest

from nes_systest.cli import main

TOPOLOGY = """
workers:
  - {host: "a:1", data_address: "a:2", downstream: ["relay:1"]}
  - {host: "b:1", data_address: "b:2", downstream: ["z:1"], max_operators: CAPACITY}
  - {host: "relay:1", data_address: "relay:2", downstream: ["z:1"], max_operators: 0}
  - {host: "z:1", data_address: "z:2"}
allow_source_placement: ["a:1"]
allow_sink_placement: ["z:1"]
"""
QUERY = """
SELECT start, k, COUNT(*) AS n, SUM(v * 2) AS doubled, AVG(v) AS mean, MIN(v) AS minimum FROM readings
WHERE ts != 3 GROUP BY k WINDOW SLIDING(ts, SIZE 20 MS, ADVANCE BY 10 MS) INTO File();
"""
SCRIPT = rf"""
CREATE LOGICAL SOURCE readings(k VARSIZED, v INT32, ts UINT64 NOT NULL);
CREATE PHYSICAL SOURCE FOR readings TYPE File;
ATTACH INLINE
x,1,1
x,100,3
,5,12

CREATE PHYSICAL SOURCE FOR readings TYPE File SET('a:1' AS "SOURCE"."HOST");
ATTACH INLINE
x,,2

CREATE PHYSICAL SOURCE FOR readings TYPE File SET('b:1' AS "SOURCE"."HOST");
ATTACH INLINE
x,4,11
,-8,25

EXPLAIN (DISTRIBUTED) FORMAT TEXT {QUERY}
----
<REGEX>1 plan\(s\) on a:1 --\n0:\nSINK\(NETWORK\)\n  PARTIAL WINDOW AGG.*\n    UnionWith</REGEX>
<REGEX>on relay:1 --\n0:\nSINK\(NETWORK\)\n  SOURCE\(NETWORK\)\n--</REGEX>
<REGEX>on z:1 --[\s\S]*MERGE WINDOW AGG</REGEX>
==END==

Configuration worker.default_query_optimization.disabled_rules: [prune_columns, split_aggregates]
{QUERY}
----
0,x,3,10,2.5,1
0,NULL,1,10,5.0,5
10,x,1,8,4.0,4
10,NULL,2,-6,-1.5,-8
20,NULL,1,-16,-8.0,-8
"""


@pytest.mark.parametrize(
    "capacity", ["0", "9"], ids=["one worker without capacity", "all workers with capacity"]
)
def test_two_phase_aggregation_matches_single_phase_result(tmp_path, capacity):
    (tmp_path / "topology.yaml").write_text(TOPOLOGY.replace("CAPACITY", capacity))
    (tmp_path / "Split.test").write_text(SCRIPT)
    assert main(["-t", str(tmp_path / "Split.test"), "-c", str(tmp_path / "topology.yaml")]) == 0
