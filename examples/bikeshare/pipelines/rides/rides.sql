MODEL (description "Each unlock with the later returns of its bike in the same hour");

WITH timed AS (
    SELECT start AS hour, u.bike, u.station AS origin, r.station AS destination, u.member,
           @started_minutes("u.ts", "r.ts") AS minutes
    FROM __ref("public_unlocks") AS u
    JOIN __source("returns") AS r ON u.bike = r.bike AND r.ts > u.ts
    WINDOW TUMBLING(u.ts, r.ts, SIZE 1 HOUR)
)
SELECT hour, bike, origin, destination, minutes, @fare_cents("minutes", "member") AS cents
FROM timed
