TEST (name "takings are summed by station and hour");

WITH __ref__rides AS (
    SELECT * FROM (VALUES
        (7200000, 'park', 45),
        (0, 'park', 100),
        (0, 'museum', 30),
        (0, 'park', 250)
    ) AS t(hour, origin, cents)
),
__expected__hourly_takings AS (
    SELECT * FROM (VALUES
        (0, 'museum', 1, 30),
        (0, 'park', 2, 350),
        (7200000, 'park', 1, 45)
    ) AS t(hour, station, rides, cents)
)
SELECT 1;

TEST (name "a missing reading counts as flat");

WITH __source__returns AS (
    SELECT * FROM (VALUES (1, 19), (2, 20), (3, NULL)) AS t(bike, battery)
),
__expected__flat_batteries AS (
    SELECT 1 AS bike, 19 AS battery
    UNION ALL
    SELECT 3 AS bike, NULL AS battery
)
SELECT 1;
