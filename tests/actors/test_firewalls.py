"""`ports` behind a packet filter, and `advertise` behind a port mapping."""

import contextlib
import re
import socket

import pytest

import collective
from collective import ConfigError
from tests.hosts import ADDRESS, BARRIER, GO_ON
from tests.network import network
from tests.processes import Job, everywhere

PORTS = "29401-29403"
EXCHANGE = "answer = client.all_to_all(np.arange(client.world_size)).wait().tolist()"
IMPATIENT = "import collective.cluster.rendezvous as r; r._FIRST_MESH_SECONDS = 1\n"


def firewall(host, ports):
    host.filter(f"""table inet test {{ chain input {{
        type filter hook input priority 0; policy drop
        iif lo accept
        ct state established,related accept
        tcp dport {{ {ports} }} accept
    }}; }}""")


def behind_nat(inner, router, ports):
    """Leave `inner` only a private address, to which `router` forwards these ports of its own."""
    private = inner.address.replace("10.9.0.", "192.168.7.")
    inner.run(f"""
        ip address flush dev wire
        ip address add {private}/24 dev wire
        ip route add default via 192.168.7.254
    """)
    router.run("""
        ip address add 192.168.7.254/24 dev wire
        echo 1 > /proc/sys/net/ipv4/ip_forward
        for each in all wire; do echo 0 > /proc/sys/net/ipv4/conf/$each/send_redirects; done
    """)
    router.filter(f"""table ip test {{
        chain inward {{
            type nat hook prerouting priority dstnat
            ip daddr {router.address} tcp dport {{ {ports} }} dnat to {private}
        }}
        chain outward {{
            type nat hook postrouting priority srcnat
            ip saddr 192.168.7.0/24 snat to {router.address}
        }}
    }}""")
    return private


@contextlib.contextmanager
def hosts_and_job(count, **options):
    with network(count) as hosts, Job("auto", address=ADDRESS, token="t", **options) as job:
        yield hosts, job


def exchange_and_reform(nodes):
    count = len(nodes)
    for _ in range(2):
        assert everywhere(nodes, EXCHANGE) == [[rank] * count for rank in range(count)]
        assert everywhere(nodes, GO_ON) == [list(range(count))] * count


def test_behind_a_firewall_ports_opens_a_way_for_start_up_dials_on_demand_reforms_and_joiners():
    with hosts_and_job(3, num_nodes=6, ports=PORTS) as (hosts, job):
        for host in hosts:
            firewall(host, f"29400, {PORTS}")
        nodes = [job.on(hosts[rank // 2], node_rank=rank) for rank in range(6)]
        exchange_and_reform(nodes)
        joiner = job.on(hosts[1], join=True, num_nodes=1)
        joiner.tell(BARRIER)
        everywhere(nodes, f"client = client.reform(min_nodes=7).wait(); {BARRIER}")
        assert joiner.answer() == 6
        exchange_and_reform([*nodes, joiner])


def test_without_ports_the_error_names_the_address_that_was_dialled_and_the_option():
    with hosts_and_job(2, num_nodes=2, peer_timeout=1) as (hosts, job):
        for host in hosts:
            firewall(host, "29400")
        nodes = [job.on(host, IMPATIENT, node_rank=rank) for rank, host in enumerate(hosts)]
        for error in [node.answer() for node in nodes]:
            assert re.search(r"10\.9\.0\.2:\d+: no answer .* option ports", str(error)), error


@pytest.mark.parametrize("hidden", [2, 0], ids=["a node", "the orchestrator's node"])
def test_behind_a_port_mapping_a_node_is_dialled_where_it_advertises(hidden):
    with hosts_and_job(4, num_nodes=6, ports=PORTS) as (hosts, job):
        router, inner = hosts.pop(hidden), hosts[hidden]
        behind_nat(inner, router, f"29400, {PORTS}")
        places = [hosts[rank // 2] for rank in range(6)]
        nodes = [
            job.on(host, node_rank=rank, advertise=router.address if host is inner else None)
            for rank, host in enumerate(places)
        ]
        exchange_and_reform(nodes)


def test_without_advertise_the_error_names_the_private_address():
    with hosts_and_job(3, num_nodes=2, ports=PORTS, peer_timeout=1) as (hosts, job):
        private = behind_nat(hosts[1], hosts.pop(), PORTS)
        nodes = [job.on(host, IMPATIENT, node_rank=rank) for rank, host in enumerate(hosts)]
        for error in [node.answer() for node in nodes]:
            assert f"{private}:29401" in str(error) and "advertise" in str(error)


def test_a_range_whose_ports_are_all_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, Job(num_nodes=2) as job:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"every port of ports='{port}' is in use"):
            collective.connect(**job.options, node_rank=0, ports=str(port)).client.barrier().wait()
