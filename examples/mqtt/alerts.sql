CREATE LOGICAL SOURCE readings(ts UINT64 NOT NULL, sensor VARSIZED NOT NULL, celsius FLOAT64);

CREATE PHYSICAL SOURCE FOR readings TYPE MQTT SET(
    'mqtt://127.0.0.1:1883' AS SOURCE.SERVER_URI,
    'sensors/+' AS SOURCE.TOPIC,
    'JSON' AS INPUT_FORMATTER.TYPE);

-- A sensor's clock may lag the others by half a second.
SELECT start, sensor, AVG(celsius) AS average
FROM readings
GROUP BY sensor
WINDOW TUMBLING(ts, SIZE 1 SEC) WATERMARK(ts, 500 MS)
HAVING AVG(celsius) > 90
INTO MQTT(
    'mqtt://127.0.0.1:1883' AS SINK.SERVER_URI,
    'alerts' AS SINK.TOPIC,
    'JSON' AS SINK.OUTPUT_FORMAT);
