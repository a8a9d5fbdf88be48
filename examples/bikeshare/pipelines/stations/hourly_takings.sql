MODEL (sink takings, description "What the rides from each station brought in");

SELECT start AS hour, origin AS station, COUNT(*) AS rides, SUM(cents) AS cents
FROM __ref("rides")
GROUP BY origin WINDOW TUMBLING(hour, SIZE 1 HOUR)
