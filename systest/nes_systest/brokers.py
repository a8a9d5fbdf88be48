"""Runs MQTT and Kafka brokers on the loopback interface, for tests and benchmarks."""

from __future__ import annotations

import ctypes
import getpass
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

_START_TIMEOUT_SECONDS = 30
_ALL_BROKERS = -1
_CONNECT_BODY = b"\0\4MQTT\4\2\0\0\0\0"
"""The body of a CONNECT packet: MQTT 3.1.1, a clean session, no keep-alive and no client id."""


def find_mosquitto() -> str | None:
    return shutil.which("mosquitto", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


class Mosquitto:
    """A Mosquitto process that persists sessions in `directory`, with no limit on queued messages.

    `settings` are additional configuration lines. `anonymous` allows clients without credentials.
    """

    def __init__(self, directory: Path, *settings: str, anonymous: bool = True) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._config_path, self._log_path = directory / "mosquitto.conf", directory / "mosquitto.log"
        lines = [
            f"user {getpass.getuser()}",
            f"listener {self.port} 127.0.0.1",
            f"allow_anonymous {str(anonymous).lower()}",
            "persistence true",
            f"persistence_location {directory}/",
            "max_queued_messages 0",
            "set_tcp_nodelay true",
        ]
        self._config_path.write_text("\n".join([*lines, *settings, ""]))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        with self._log_path.open("w") as log:
            command = [find_mosquitto() or "mosquitto", "-c", str(self._config_path)]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while " running" not in self.read_log():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"Mosquitto did not start:\n{self.read_log()}")
            time.sleep(0.005)

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def read_log(self) -> str:
        return self._log_path.read_text()


def publish_messages(
    broker: Mosquitto, topic: str, payloads: Sequence[bytes], *, retain: bool = False
) -> None:
    """Publishes up to 65,535 `payloads` to `topic` on `broker` at QoS 1, and waits for each PUBACK.

    Writes raw packets, which is many times faster than paho. `retain` sets the RETAIN flag of each message.
    """
    topic_field = len(topic.encode()).to_bytes(2) + topic.encode()
    packets = [
        _encode_packet(0x32 | retain, topic_field + n.to_bytes(2) + body)
        for n, body in enumerate(payloads, 1)
    ]
    with (
        socket.create_connection(("127.0.0.1", broker.port), 60) as connection,
        connection.makefile("rb") as responses,
    ):
        connection.sendall(b"".join([_encode_packet(0x10, _CONNECT_BODY), *packets]))
        # The CONNACK and each PUBACK have four bytes.
        if len(responses.read(4 + 4 * len(packets))) < 4 + 4 * len(packets):
            raise ConnectionError(f"the broker disconnected before acknowledging {len(packets)} messages")


def _encode_packet(header_byte: int, body: bytes) -> bytes:
    length, header = len(body), [header_byte]
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length]) + body


class MockKafka:
    """A wrapper of librdkafka's mock cluster, which retains the last 5 MiB of each partition.

    It uses ctypes, because confluent-kafka does not expose the mock API. In its methods, an error is a
    numeric Kafka error code, and `api_key` is the number of a request type in the Kafka protocol.
    """

    def __init__(self, broker_count: int = 1) -> None:
        from confluent_kafka import cimpl

        self._library = ctypes.CDLL(cimpl.__file__)
        config = self._call_library("conf_new")
        settings = {"test.mock.num.brokers": broker_count, "log_level": 0, "enable.metrics.push": "false"}
        for key, value in settings.items():
            self._call_library(
                "conf_set", config, key.encode(), str(value).encode(), None, ctypes.c_size_t(0)
            )
        self._client = self._call_library("new", 0, config, None, ctypes.c_size_t(0))
        self._cluster = self._call_library("handle_mock_cluster", self._client)
        self.address = ctypes.string_at(self._call_library("mock_cluster_bootstraps", self._cluster)).decode()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._call_library("destroy", self._client)

    def create_topic(self, name: str, partitions: int) -> None:
        self._call_library("mock_topic_create", self._cluster, name.encode(), partitions, 1)

    def delete_topic(self, name: str) -> None:
        self._call_library("mock_topic_delete", self._cluster, name.encode())

    def delete_records(self, topic: str, partition: int, before_offset: int) -> None:
        offset = ctypes.c_int64(before_offset)
        self._call_library("mock_partition_delete_records", self._cluster, topic.encode(), partition, offset)

    def set_topic_error(self, topic: str, error: int) -> None:
        """Makes metadata responses report the error code `error` for `topic`. 0 clears the error."""
        self._call_library("mock_topic_set_error", self._cluster, topic.encode(), error)

    def set_request_errors(self, api_key: int, errors: Sequence[int]) -> None:
        """Makes the next requests of type `api_key` fail with `errors`, one each."""
        self._call_library("mock_clear_request_errors", self._cluster, api_key)
        count, array = ctypes.c_size_t(len(errors)), (ctypes.c_int * len(errors))(*errors)
        self._call_library("mock_push_request_errors_array", self._cluster, api_key, count, array)

    def set_maximum_api_version(self, api_key: int, version: int) -> None:
        """Sets the maximum version of the request type `api_key` to `version`, for new connections."""
        self._call_library("mock_set_apiversion", self._cluster, api_key, 0, version)

    def set_latency(self, milliseconds: int) -> None:
        self._call_library("mock_broker_set_rtt", self._cluster, _ALL_BROKERS, milliseconds)

    def start_request_tracking(self) -> None:
        """Starts recording requests for `count_requests`, and discards the requests recorded so far."""
        self._call_library("mock_start_request_tracking", self._cluster)

    def count_requests(self, api_key: int) -> int:
        count = ctypes.c_size_t()
        array = self._call_library("mock_get_requests", self._cluster, ctypes.byref(count))
        requests = ctypes.cast(array, ctypes.POINTER(ctypes.c_void_p))[: count.value]
        get_api_key = self._library.rd_kafka_mock_request_api_key
        get_api_key.restype = ctypes.c_int16
        api_keys = [get_api_key(ctypes.c_void_p(request)) for request in requests]
        self._call_library("mock_request_destroy_array", array, count)
        return api_keys.count(api_key)

    def set_advertised_address(self, host: str, port: int) -> None:
        """Makes broker 1 advertise `host` and `port` in metadata responses.

        Clients would otherwise bypass a proxy after bootstrapping.
        """
        self._call_library("mock_broker_set_host_port", self._cluster, 1, host.encode(), port)

    def _call_library(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        function = getattr(self._library, f"rd_kafka_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))
