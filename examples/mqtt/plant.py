"""Simulates three sensors, one above the alert threshold, and prints the alerts that it receives."""

import argparse
import json
import random
import time

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

MEAN_CELSIUS = {"boiler": 95, "pump": 60, "valve": 40}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=1883, help="the broker's port on this machine")
    parser.add_argument("--alerts", type=int, default=5, help="exit after this many alerts")
    arguments = parser.parse_args()

    alerts: list[bytes] = []
    client = Client(CallbackAPIVersion.VERSION2)
    client.on_message = lambda _, __, message: alerts.append(message.payload)
    client.connect("127.0.0.1", arguments.port)
    client.subscribe("alerts", qos=1)
    client.loop_start()
    printed_count = 0
    while printed_count < arguments.alerts:
        for sensor, mean_celsius in MEAN_CELSIUS.items():
            celsius = round(mean_celsius + random.uniform(-3, 3), 1)
            reading = {"ts": time.time_ns() // 1_000_000, "sensor": sensor, "celsius": celsius}
            client.publish(f"sensors/{sensor}", json.dumps(reading), qos=1)
        time.sleep(0.1)
        if printed_count < len(alerts):
            print(alerts[printed_count].decode(), flush=True)
            printed_count += 1
    client.disconnect()


if __name__ == "__main__":
    main()
