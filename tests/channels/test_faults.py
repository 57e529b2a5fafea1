"""Real processes are stopped and killed. `tests/simulation` does the same with seeds."""

import signal

import pytest

from collective import CollectiveTimeoutError, ConfigError, PeerLostError
from tests.channels.kit import Party, same, weights
from tests.network import network
from tests.processes import eventually, orchestrator, outcome

NBYTES = weights(0).nbytes
# This guest's fetch stands still after 6 chunks of 16. It gets the signal when it relays the 4th.
RELAY = """
import asyncio, os
from collective.channels.fetch import Fetch
from collective.channels.part import Part
receive, encode = Fetch._receive, Part.encode
async def stand_still(fetch, *arguments):
    if fetch.part.arrived == 6 and fetch.part.stamp.serial == {serial} and not resumed:
        await asyncio.sleep(0.01)
        return await stand_still(fetch, *arguments)
    return await receive(fetch, *arguments)
def strike(part, index, base):
    if index == 3 and part.stamp.serial == {serial} and not resumed:
        resumed.append(os.kill(os.getpid(), {signal}))
    return encode(part, index, base)
Fetch._receive, Part.encode, resumed = stand_still, strike, []
"""


@pytest.mark.parametrize("version", [0, 1], ids=["whole", "changes"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_transfer_goes_on_from_another_source_when_its_relay_fails(fault, version):
    with Party() as party:
        trainer = party.guest("trainer", host="a").topic("policy")
        prelude = RELAY.format(serial=version + 1, signal=int(fault))
        relay = party.worker("relay", host="b", prelude=prelude)
        worker = party.guest("worker", host="c", peer_timeout=2).topic("policy")
        if version:
            trainer.publish(weights(0), 0).wait()
            relay.do("topic.get().wait()")
            worker.get().wait()
        trainer.publish(weights(version), version).wait()
        before = party.received("relay") if version else 0
        relay.do("fetching = topic.get()")
        eventually(lambda: party.received("relay") > before)
        assert same(worker.get().wait(15).value, weights(version))
        assert trainer.publish(weights(2), 2).wait(15) == 2
        if fault == signal.SIGKILL:
            assert relay.child.wait() == -fault
        else:
            relay.wake()
            check = "u = fetching.wait(); answer = resumed and same(u.value, weights(u.version))"
            assert relay.do(check)
        # Nothing was fetched twice.
        assert party.received("worker") < (1.04 if version else 1.001) * NBYTES


def test_a_stopped_subscriber_stalls_nobody_is_dropped_and_comes_back(either):
    client = either.here().client
    policy, stopped = client.topic("policy"), either.worker("stopped", peer_timeout=0.5)
    awake = either.guest("awake").topic("policy")
    policy.publish(weights(0), 0).wait()
    stopped.do("updates = topic.updates(); next(updates); waiting = topic.get(after=0)")
    stopped.stop()
    for version in range(1, 5):
        policy.publish(weights(version)).wait(15)
        assert same(awake.get().wait(15).value, weights(version))
        client.barrier().wait(15)
    client = client.reform().wait(15)
    eventually(lambda: policy.holders().wait() == {"awake": 4})
    stopped.wake()
    check = "answer = [same(u.value, weights(u.version)) for u in (waiting.wait(), next(updates))]"
    assert stopped.do(check) == [True, True]
    assert policy.holders().wait() == {"awake": 4, "stopped": 4}


def test_a_subscriber_that_comes_back_is_in_holders_again_without_a_get(party):
    policy, worker = party.guest().topic("policy"), party.worker("w", peer_timeout=0.3)
    policy.publish(1).wait()
    worker.do("topic.get().wait()")
    worker.stop()
    eventually(lambda: policy.holders().wait() == {})
    worker.wake()
    eventually(lambda: policy.holders().wait() == {"w": 1})


def test_a_late_subscriber_gets_the_newest_version_whole(either):
    trainer = either.worker("trainer")
    trainer.do("for version in range(4): topic.publish(weights(version), version).wait()")
    update = either.guest().topic("policy").get().wait()
    assert update.version == 3 and same(update.value, weights(3))


def test_a_time_out_names_the_source_that_is_stopped_and_leaves_out_alone(party):
    trainer, worker = party.worker("trainer"), party.guest(peer_timeout=1).topic("policy")
    trainer.do("topic.publish(weights(1)).wait()")
    trainer.stop()
    out = weights(0)
    text = rf"version 1 had not arrived, as guest 'trainer' \(pid {trainer.child.pid} on .* did not"
    with pytest.raises(CollectiveTimeoutError, match=text):
        worker.get(out=out, timeout=0.7).wait()
    assert same(out, weights(0))
    trainer.wake()
    assert same(worker.get(out=out).wait(15).value, weights(1))


def test_a_publisher_that_dies_in_a_transfer_restarts_and_goes_on(party):
    updates = party.guest("worker").topic("policy").updates()
    first = party.away(prelude=RELAY.format(serial=2, signal=9))
    first.do("from tests.channels.kit import weights; policy = client.topic('policy')")
    first.do("policy.publish(weights(1)).wait()")
    assert same((earlier := next(updates)).value, weights(1))
    first.tell("policy.publish(weights(2)).wait()")
    waiting = party.guest("other").topic("policy").get(after=1)
    assert first.child.wait() == -9
    with party.here() as second:
        assert second.client.topic("policy").publish(weights(7)).wait() == 3
        for update in next(updates), waiting.wait(15):
            assert update.version == 3 and same(update.value, weights(7))
    assert same(earlier.value, weights(1))


@pytest.mark.parametrize("fault", ["kill", "stop"])
def test_what_a_lost_getter_had_not_taken_goes_to_the_next(party, fault):
    putter = party.guest(peer_timeout=0.5 if fault == "stop" else 600).queue("rollouts")
    first = party.worker()
    for number in range(20):
        putter.put(number)
    code = "answer = [queue.get().wait() for _ in range(5)]; unread = [queue.get(), queue.get()]"
    assert first.do(code) == list(range(5))
    eventually(lambda: party.status()["queues"]["rollouts"]["depth"] == 15)
    getattr(first, fault)()
    second = party.guest().queue("rollouts")
    assert [second.get().wait(15) for _ in range(15)] == list(range(5, 20))
    putter.flush().wait(15)


def test_a_dead_putter_costs_its_own_items_alone(party):
    dead, living, getter = party.worker(), party.worker(), party.guest().queue("rollouts")
    dead.do("queue.put('first'); queue.put('second')")
    assert getter.get().wait() == "first"
    dead.kill()
    dead.child.wait()
    living.do("queue.put('living')")
    # The dead one's second item may have been on its way.
    items = list(iter(lambda: getter.get().wait(15), "living"))
    assert items in ([], ["second"])


@pytest.mark.parametrize("transport", ["auto", "python"])
def test_handles_work_in_a_broken_group_and_across_reform(transport):
    with Party(transport, served=False) as party:
        clients, victim = party.start([1, 1, 1], away=1)
        policy, rollouts = clients[0].topic("policy"), clients[1].queue("rollouts")
        worker, subscriber = party.worker("w"), clients[1].topic("policy")
        worker.do("for number in range(6): queue.put(number)")
        waiting = subscriber.get(after=1)
        assert [rollouts.get().wait() for _ in range(2)] == [0, 1]
        victim.kill()
        for work in [client.barrier() for client in clients]:
            assert isinstance(outcome(work), PeerLostError)
        policy.publish(weights(1)).wait()
        assert worker.do("answer = same(topic.get().wait().value, weights(1))")
        reforming = clients[0].reform()
        assert rollouts.get().wait() == 2
        successors = [clients[1].reform().wait(15), reforming.wait(15)]
        policy.publish(weights(2)).wait()
        assert same(waiting.wait(15).value, weights(2))
        assert [rollouts.get().wait(), successors[0].queue("rollouts").get().wait()] == [3, 4]
        assert policy.holders().wait() == {"w": 1, "rank 1": 2}


def test_all_goes_on_after_a_restart_of_the_orchestrator(party):
    client, worker = party.here().client, party.worker("w")
    policy, rollouts = client.topic("policy"), client.queue("rollouts")
    policy.publish(weights(5), 5).wait()
    worker.do("topic.get().wait(); waiting = topic.get(after=5); queue.put(0); queue.put(1)")
    assert rollouts.get().wait() == 0
    party.server.kill()
    party.server.wait()
    worker.do("queue.put(2)")
    assert [rollouts.get().wait(15) for _ in range(2)] == [1, 2]
    party.serve()
    assert policy.publish(weights(6)).wait(15) == 6
    assert worker.do("answer = same(waiting.wait().value, weights(6))")
    party.guest().queue("rollouts").put(3)
    assert rollouts.get().wait(15) == 3 and party.received("w") < 1.04 * NBYTES


def on_hosts(party, hosts):
    return [party.worker(f"w{n}", prelude=host.entry) for n, host in enumerate(hosts)]


def test_guests_behind_firewalls_need_only_dial_out():
    options = {"address": "10.9.0.1:29400", "token": "t", "peer_timeout": 2}
    with network(3) as hosts, Party("auto", served=False, **options) as party:
        trainer = party.on(hosts[0])
        for host in hosts[1:]:
            host.filter("""table inet wall { chain input {
                type filter hook input priority 0; tcp flags syn / syn,ack drop
            }; }""")
        workers = on_hosts(party, hosts[1:])
        trainer.do("client.topic('policy').publish(np.arange(1 << 20)).wait()")
        trainer.do("client.queue('rollouts').put('prompt')")
        for worker in workers:
            worker.tell("answer = topic.get().wait().value.sum()")
        assert [worker.answer() for worker in workers] == [sum(range(1 << 20))] * 2
        assert workers[0].do("answer = queue.get().wait()") == "prompt"


def test_a_trainer_that_listens_on_loopback_alone_dials_its_guests():
    with network(2) as hosts, Party(served=False, address="10.9.0.1:29400", token="t") as party:
        trainer = party.on(hosts[0], address="0.0.0.0:29400")
        (worker,) = on_hosts(party, hosts[1:])
        trainer.do("client.topic('policy').publish('weights').wait()")
        assert worker.do("answer = topic.get().wait().value; queue.put(7)") == "weights"
        assert trainer.do("answer = client.queue('rollouts').get().wait()") == 7


def test_resets_lose_and_repeat_no_item():
    options = {"address": "10.9.0.1:29400", "token": "t"}
    with network(3) as hosts, Party(served=False, **options) as party:
        party.enter_context(orchestrator(options["address"], hosts[0].prefix, token="t"))
        putter, getter = on_hosts(party, hosts[1:])
        putter.do("for number in range(3000): queue.put([number, bytes(1000)])")
        got, resets = [], 0
        for turn in range(6):
            got += getter.do("answer = [queue.get().wait()[0] for _ in range(500)]")
            resets += hosts[1 + turn % 2].reset("")
        if not resets:
            pytest.skip("this kernel cannot reset a connection on demand")
        assert got == list(range(3000)) and putter.do("queue.flush().wait()") is None


def test_a_killed_guest_whose_connection_is_reset_goes_although_it_may_be_silent_for_ever(party):
    guest, worker = party.guest(), party.worker("w", peer_timeout="inf")
    guest.topic("policy").publish(1).wait()
    worker.do("topic.get().wait(); queue.put(1)")
    worker.stop()
    # The news of a getter stays unread, so the kernel resets the connection.
    waiting = guest.queue("rollouts").get()
    eventually(lambda: party.status()["queues"]["rollouts"]["getters"])
    worker.kill()
    eventually(lambda: guest.topic("policy").holders().wait() == {})
    assert not waiting.done()


LIMIT = """
import resource
def leave(spare):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    os.close(lowest := os.open("/dev/null", os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest + spare, hard))
"""


def test_guests_cannot_take_the_descriptors_that_a_trainer_needs():
    with Party(served=False) as party:
        trainer = party.away(prelude=LIMIT)
        trainer.do("client.topic('policy').publish(1).wait(); leave(50)")
        with pytest.raises(ConfigError, match=r"node 0 .* near its limit of \d+ open files"):
            for _ in range(50):
                party.guest()
        assert trainer.do("answer = len([open('/dev/null') for _ in range(16)])") == 16
        assert trainer.do("answer = client.all_reduce(3).wait()") == 3


def test_a_node_that_had_no_descriptor_for_its_first_call_makes_the_next(party):
    trainer = party.away(prelude=LIMIT)
    error = trainer.do("leave(0); client.topic('policy').publish(1).wait()")
    assert isinstance(error, ConfigError) and "ulimit -n" in str(error)
    code = "resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))\n"
    assert trainer.do(code + "answer = client.topic('policy').publish(1).wait()") == 1
