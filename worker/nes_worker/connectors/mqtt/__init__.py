"""The MQTT source and sink, based on paho-mqtt."""
