import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nes_systest.fault_proxy import FaultProxy, Toward


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def proxy(listener):
    with FaultProxy(f"127.0.0.1:{listener.getsockname()[1]}") as proxy:
        yield proxy


@pytest.fixture
def socket_pair(listener, proxy):
    with connect_to_proxy(proxy) as client, listener.accept()[0] as server:
        yield client, server


def connect_to_proxy(proxy):
    return socket.create_connection((proxy.host, proxy.port))


def receive_exactly(endpoint, size):
    return endpoint.recv(size, socket.MSG_WAITALL)


def assert_receives_nothing(endpoint):
    endpoint.settimeout(0.05)
    with pytest.raises(TimeoutError):
        endpoint.recv(1)
    endpoint.settimeout(None)


def test_proxy_forwards_bytes_and_half_close_unchanged(proxy, socket_pair):
    client, server = socket_pair
    data = random.Random(1).randbytes(8 << 20)
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: (client.sendall(data), client.shutdown(socket.SHUT_WR)))
        assert receive_exactly(server, len(data) + 1) == data
    server.sendall(b"reply")
    assert receive_exactly(client, 5) == b"reply"
    proxy.close()
    assert (proxy.connections, proxy.forwarded) == (1, {Toward.SERVER: len(data), Toward.CLIENT: 5})


@pytest.mark.parametrize("byte_count", [1, 5, 10])
def test_cut_resets_both_sockets_after_byte_count(proxy, socket_pair, byte_count):
    client, server = socket_pair
    proxy.cut(after=byte_count, toward=Toward.SERVER)
    server.sendall(b"not counted")
    assert receive_exactly(client, 11) == b"not counted"
    client.sendall(b"0123456789")
    assert receive_exactly(server, byte_count) == b"0123456789"[:byte_count]
    for endpoint in socket_pair:
        with pytest.raises(ConnectionResetError):
            endpoint.recv(1)


def test_stall_blocks_only_existing_connections_until_heal(listener, proxy, socket_pair):
    client, server = socket_pair
    proxy.stall(after=2)
    client.sendall(b"abcd")
    assert receive_exactly(server, 2) == b"ab"
    with connect_to_proxy(proxy) as second_client, listener.accept()[0] as second_server:
        second_client.sendall(b"x")
        assert receive_exactly(second_server, 1) == b"x"
    assert_receives_nothing(server)
    proxy.heal()
    assert receive_exactly(server, 2) == b"cd"


def test_partition_stalls_open_and_new_connections(listener, proxy, socket_pair):
    client, server = socket_pair
    proxy.partition()
    with connect_to_proxy(proxy) as second_client:
        second_client.sendall(b"x")
        server.close()
        assert_receives_nothing(client)
        assert proxy.connections == 1
        proxy.heal()
        with listener.accept()[0] as second_server:
            assert (receive_exactly(second_server, 1), client.recv(1)) == (b"x", b"")


def test_refuse_rejects_new_connections_until_heal(proxy, socket_pair):
    proxy.refuse()
    with pytest.raises(ConnectionRefusedError):
        connect_to_proxy(proxy)
    socket_pair[0].sendall(b"x")
    assert receive_exactly(socket_pair[1], 1) == b"x"
    proxy.heal()
    connect_to_proxy(proxy).close()


@pytest.mark.parametrize(("fault", "amount"), [("delay", 0.05), ("split", 1)])
def test_delay_and_split_add_latency(proxy, socket_pair, fault, amount):
    getattr(proxy, fault)(amount)
    start = time.monotonic()
    socket_pair[0].sendall(bytes(range(60)))
    assert receive_exactly(socket_pair[1], 60) == bytes(range(60))
    assert time.monotonic() - start >= 0.05


def test_unavailable_target_resets_client_connection(listener, proxy):
    listener.close()
    with pytest.raises(ConnectionResetError), connect_to_proxy(proxy) as client:
        client.recv(1)
