CREATE SINK takings (
    hour UINT64 NOT NULL, station VARSIZED NOT NULL, rides UINT64 NOT NULL, cents UINT64 NOT NULL
) TYPE File SET ('takings.csv' AS SINK.FILE_PATH);

CREATE SINK workshop (bike UINT32 NOT NULL, station VARSIZED NOT NULL, battery UINT8) TYPE Print;
