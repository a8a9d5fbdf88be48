CREATE LOGICAL SOURCE readings(ts INT64 NOT NULL, site VARSIZED, level FLOAT64, n INT32);
CREATE PHYSICAL SOURCE FOR readings TYPE File SET('readings.csv' AS SOURCE.FILE_PATH, 'source-node:8080' AS SOURCE.HOST);
CREATE PHYSICAL SOURCE FOR readings TYPE File SET('part-*.csv.gz' AS SOURCE.FILE_PATH, 'sink-node:8080' AS SOURCE.HOST);
CREATE LOGICAL SOURCE ticks(t INT64 NOT NULL, k INT32);
CREATE PHYSICAL SOURCE FOR ticks TYPE File SET('ticks.parquet' AS SOURCE.FILE_PATH, 'sink-node:8080' AS SOURCE.HOST);

SELECT 'tumbling' AS part, start AS w, site, SUM(n) + MIN(level) + MAX(n) + ROUND(STDDEV(level), 6) AS x
FROM readings GROUP BY site WINDOW TUMBLING(ts, SIZE 700 MS)
UNION
SELECT 'sliding' AS part, start AS w, site, AVG(level) + COUNT(n) AS x
FROM readings GROUP BY site WINDOW SLIDING(ts, SIZE 300 MS, ADVANCE BY 40 MS)
UNION
SELECT 'median' AS part, start AS w, site, MEDIAN(level) AS x
FROM readings GROUP BY site WINDOW TUMBLING(ts, SIZE 700 MS)
UNION
SELECT 'join' AS part, start AS w, site, level AS x
FROM readings JOIN ticks ON n = k WINDOW TUMBLING(ts, t, SIZE 700 MS)
UNION
SELECT 'limit' AS part, CAST(t AS UINT64) AS w, 'ticks' AS site, CAST(k AS FLOAT64) AS x FROM (SELECT * FROM ticks LIMIT 7)
UNION
SELECT 'values' AS part, UINT64(0) AS w, 'none' AS site, 0.5 AS x
INTO File('out.csv' AS SINK.FILE_PATH);
