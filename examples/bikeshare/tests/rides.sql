TEST (name "a guest pays to unlock, and a member does not");

WITH __source__unlocks AS (
    SELECT * FROM (VALUES (1, 'harbour', 0, TRUE), (2, 'harbour', 0, FALSE)) AS t(bike, station, ts, member)
),
__source__returns AS (
    SELECT * FROM (VALUES (1, 600000), (2, 600001)) AS t(bike, ts)
),
__expected__rides AS (
    SELECT * FROM (VALUES (1, 10, 150), (2, 11, 265)) AS t(bike, minutes, cents)
),
__expected__hourly_takings AS (
    SELECT 'harbour' AS station, 2 AS rides, 415 AS cents
)
SELECT 1;

TEST (name "a mechanic's round is no ride");

WITH __source__unlocks AS (
    SELECT 3 AS bike, 'depot' AS station, 1000 AS ts
),
__source__returns AS (
    SELECT 3 AS bike, 90000 AS ts
),
__assert__nothing_from_the_depot AS (
    SELECT bike FROM __ref("rides") WHERE origin = 'depot'
)
SELECT 1;
