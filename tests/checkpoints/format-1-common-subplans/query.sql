CREATE LOGICAL SOURCE readings(ts INT64 NOT NULL, k INT32, n INT64);
CREATE PHYSICAL SOURCE FOR readings TYPE File SET('readings.csv' AS SOURCE.FILE_PATH);
CREATE LOGICAL SOURCE ticks(t INT64 NOT NULL);
CREATE PHYSICAL SOURCE FOR ticks TYPE Generator SET(
    'SEQUENCE INT64 0 3000 50' AS SOURCE.GENERATOR_SCHEMA,
    'ALL' AS SOURCE.STOP_GENERATOR_WHEN_SEQUENCE_FINISHES,
    'emit_rate 60' AS SOURCE.GENERATOR_RATE_CONFIG);

WITH totals AS (SELECT start AS w, k, SUM(n) AS total FROM readings GROUP BY k WINDOW TUMBLING(ts, SIZE 300 MS))
SELECT 'shared aggregate' AS part, start AS w, a.total AS x, b.total AS y
FROM totals a JOIN totals b ON a.k < b.k WINDOW TUMBLING(a.w, b.w, SIZE 900 MS)
UNION
SELECT 'shared source' AS part, start AS w, a.t AS x, b.t AS y
FROM ticks a JOIN ticks b ON a.t + 200 = b.t WINDOW TUMBLING(a.t, b.t, SIZE 700 MS)
UNION
SELECT 'file read twice' AS part, start AS w, a.ts AS x, b.ts AS y
FROM readings a JOIN readings b ON a.n = b.n AND a.k < b.k WINDOW TUMBLING(a.ts, b.ts, SIZE 700 MS)
INTO File('out.csv' AS SINK.FILE_PATH);
