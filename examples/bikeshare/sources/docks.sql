-- A dock reports each bike that leaves it, and each that comes back. Times are in milliseconds.
CREATE LOGICAL SOURCE unlocks (
    bike UINT32 NOT NULL, station VARSIZED NOT NULL, ts UINT64 NOT NULL, member BOOLEAN NOT NULL
);
CREATE PHYSICAL SOURCE FOR unlocks TYPE File SET ('data/unlocks.csv' AS SOURCE.FILE_PATH);

CREATE LOGICAL SOURCE returns (
    bike UINT32 NOT NULL, station VARSIZED NOT NULL, ts UINT64 NOT NULL, battery UINT8
);
CREATE PHYSICAL SOURCE FOR returns TYPE File SET ('data/returns.csv' AS SOURCE.FILE_PATH);
