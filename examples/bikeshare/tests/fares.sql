TEST (mode macro, name "a started minute counts in full");

WITH spans AS (
    SELECT * FROM (VALUES (0, 0), (0, 1), (0, 60000), (0, 60001)) AS t(began, ended)
),
__macro_actual__ AS (
    SELECT ended, @started_minutes("began", "ended") AS minutes FROM spans
),
__macro_expected__ AS (
    SELECT * FROM (VALUES (0, 0), (1, 1), (60000, 1), (60001, 2)) AS t(ended, minutes)
)
SELECT 1;
