import asyncio
import json
import os
import signal
import threading

import numpy as np
import pytest

import collective
from collective import (
    AuthError,
    ClosedError,
    CollectiveTimeoutError,
    ConfigError,
    PeerLostError,
    UsageError,
)
from tests.channels.kit import Party, weights
from tests.commands import invoke
from tests.meeting import descriptors, free_address
from tests.processes import eventually, script


def test_a_guest_has_a_name_a_device_and_the_store(party):
    named, unnamed, other = party.guest("wörker 3"), party.guest(), party.guest()
    assert (named.name, named.device) == ("wörker 3", "cpu")
    assert unnamed.name != other.name and str(os.getpid()) in other.name
    waiting = other.store.get("key")
    named.store.set("key", {"a": (1, 2)})
    assert [named.store.add("n", 2).wait(), other.store.add("n", 3).wait()] == [2, 5]
    assert waiting.wait() == {"a": (1, 2)} and other.store.check(["key", "n"]).wait()
    assert other.store.delete("key").wait() and other.store.wait("n").wait() is None
    with pytest.raises(
        CollectiveTimeoutError, match=r"store.get on guest .*'key' had not been set"
    ):
        other.store.get("key", timeout=0).wait()
    with pytest.raises(UsageError, match="a ndarray is not plain data"):
        other.store.set("key", np.ones(1)).wait()


def test_the_store_lasts_for_as_long_as_a_run_or_a_guest_does(party):
    guest = party.guest()
    guest.store.set("early", 1).wait()
    waiting = guest.store.get("stop")
    with party.here() as trainer:
        assert trainer.client.store.get("early").wait() == 1
        trainer.client.store.set("stop", True).wait()
    assert waiting.wait() and guest.store.check("stop").wait()
    guest.close().wait()
    eventually(lambda: party.status() is None)
    with party.here() as trainer:
        assert not trainer.client.store.check("stop").wait()


def test_a_name_in_use_is_refused_until_its_guest_has_gone(party):
    first = party.worker("w")
    with pytest.raises(
        ConfigError, match=f"'w' is taken in job 'default', by pid {first.child.pid}"
    ):
        party.guest("w")
    assert party.guest("w", job="another").name == "w"
    first.kill()
    first.child.wait()
    eventually(lambda: party.status() is None)
    assert party.guest("w").name == "w"


def test_jobs_keep_their_topics_and_queues_apart(party):
    ours, theirs = party.guest(), party.guest(job="another")
    ours.topic("t").publish(1).wait()
    ours.queue("t").put(1).wait()
    for work in theirs.topic("t").get(timeout=0.05), theirs.queue("t").get(timeout=0.05):
        with pytest.raises(CollectiveTimeoutError):
            work.wait()


async def test_a_guest_may_come_before_the_job_and_never_hosts_it():
    with Party(served=False) as party:
        guest = party.guest(wait=False)
        update, _ = guest.topic("t").get(), guest.queue("q").put("early")
        entering = asyncio.ensure_future(guest)
        await asyncio.sleep(0.05)
        assert not entering.done()
        client = (await party.here()).client
        await client.topic("t").publish("first")
        assert await entering is guest and (await update).value == "first"
        assert await client.queue("q").get() == "early"


def test_a_guest_waits_for_the_orchestrator_until_its_time_out():
    guest = collective.attach(name="w", address=free_address(), connect_timeout=0.1)
    waiting = guest.topic("t").get()
    text = (
        r"guest 'w' of job 'default' at .*: after 0.1 s, no orchestrator answered \(connection ref"
    )
    with pytest.raises(CollectiveTimeoutError, match=text), guest:
        pass
    with pytest.raises(CollectiveTimeoutError, match=text):
        waiting.wait(15)


def test_a_guest_needs_the_token():
    with Party(token="secret") as party:
        with pytest.raises(AuthError, match="do not share a token"):
            party.guest(token="guess")
        party.guest().topic("t").publish(1).wait()
        assert party.guest().topic("t").get().wait().value == 1


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"address": None}, "needs the job's address"),
        ({"node_rank": 0}, "has no rank, so it takes no node_rank="),
        ({"join": True}, "takes no join="),
        ({"devices": 2}, "a guest has one device"),
        ({"adress": "x"}, "Did you mean 'address'"),
        ({"name": ""}, "name must be printable text"),
        ({"name": "a\nb"}, "name must be printable text"),
        ({"name": "rank 3"}, "kept for a client"),
    ],
)
def test_invalid_options_are_refused_at_once(options, text):
    with pytest.raises(ConfigError, match=text):
        collective.attach(**{"address": "127.0.0.1:9", "environ": False} | options)


def test_a_guest_reads_its_own_variables_and_no_launcher_s(party, monkeypatch):
    variables = {
        "RANK": "3",
        "WORLD_SIZE": "8",
        "COLLECTIVE_NUM_NODES": "2",
        "COLLECTIVE_SERVE": "1",
    }
    for name, value in (variables | {"COLLECTIVE_ADDRESS": party.options["address"]}).items():
        monkeypatch.setenv(name, value)
    with collective.attach(name="w"):
        assert [guest["name"] for guest in party.status()["guests"]] == ["w"]


def test_a_closed_guest_leaves_no_socket_and_no_thread(party):
    other = party.worker()
    other.do("topic.publish(weights(0)).wait(); queue.put(1)")
    before, threads = descriptors(), set(threading.enumerate())
    with party.guest(transport="auto") as guest:
        topic, queue = guest.topic("policy"), guest.queue("rollouts")
        assert topic.get().wait().version == queue.get().wait() == 1
        topic.publish(weights(1)).wait()
        assert other.do("answer = topic.get().wait().version") == 2
        waits = [topic.get(after=5), queue.get(), guest.store.get("never")]
    for work in (*waits, topic.holders(), queue.put(1), guest.store.check("x")):
        with pytest.raises(ClosedError, match="it has closed"):
            work.wait(15)
    eventually(lambda: descriptors() <= before and set(threading.enumerate()) <= threads)


def test_leaving_the_block_with_an_exception_waits_for_no_getter(party, caplog):
    with pytest.raises(ZeroDivisionError), party.guest(peer_timeout=600) as guest:
        guest.queue("q").put(1)
        raise ZeroDivisionError
    eventually(lambda: "dropped its items: 1 item of" in caplog.text)


def test_a_forked_child_gets_errors_and_disturbs_nothing(party):
    worker, trainer = party.worker(transport="auto"), party.guest(transport="auto")
    trainer.topic("policy").publish(weights(0)).wait()
    code = """
topic.get().wait()
waiting = queue.get()
if (child := os.fork()) == 0:
    works = [waiting, topic.get(), queue.put(1), guest.store.check("x")]
    from tests.processes import outcome
    os._exit(sum("forked from" in str(outcome(work, 0)) for work in works))
answer = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""
    assert worker.do(code) == 4
    trainer.queue("rollouts").put("for the parent")
    assert worker.do("answer = waiting.wait()") == "for the parent"


def test_the_interpreter_s_exit_waits_until_the_items_are_taken(party):
    code = "import collective, json, sys\n"
    code += "collective.attach(address=json.loads(sys.argv[1])).queue('q').put('last')\n"
    with script(code + "print(flush=True)", party.options["address"]) as child:
        child.stdout.readline()
        assert party.guest().queue("q").get().wait(15) == "last" and child.wait(15) == 0


def test_a_signal_handler_may_use_a_queue_that_it_has_interrupted(party):
    worker = party.worker()
    worker.tell("""
import signal
got, own = [], guest.queue("own")
def handler(*_):
    own.put(("handler", len(got))).wait()
    got.append(own.get().wait())
    signal.setitimer(signal.ITIMER_REAL, 0.0003)
signal.signal(signal.SIGALRM, handler)
signal.setitimer(signal.ITIMER_REAL, 0.0003)
for number in range(1500):
    own.put(("main", number)).wait()
    own.put(("main", -number - 1)).wait()
    item = own.get().wait()
    got.append(item)
signal.signal(signal.SIGALRM, signal.SIG_IGN)
got += [own.get().wait() for _ in range(1500)]
own.flush(timeout=10).wait()
answer = got
""")
    got = worker.answer()
    assert sorted(n for who, n in got if who == "main") == list(range(-1500, 1500))
    assert len(got) > 3000


def test_ctrl_c_ends_a_wait_and_loses_no_item(party):
    worker, trainer = party.worker(), party.guest()
    worker.tell("try:\n print(pickle.dumps(0).hex(), flush=True); queue.get().wait()\n"
                "except KeyboardInterrupt:\n answer = 'interrupted'")  # fmt: skip
    worker.answer()
    eventually(lambda: party.status()["queues"].get("rollouts", {}).get("waiting_gets"))
    worker.child.send_signal(signal.SIGINT)
    assert worker.answer() == "interrupted"
    trainer.queue("rollouts").put("kept")
    assert worker.do("answer = queue.get().wait()") == "kept"


def test_guests_learn_that_the_node_which_hosted_the_orchestrator_has_ended():
    with Party(served=False) as party:
        trainer, guest = party.away(), party.guest()
        waits = [guest.topic("t").get(), guest.queue("q").get(), guest.store.get("k")]
        guest.queue("other").put(1)
        trainer.kill()
        for work in (*waits, guest.queue("other").flush()):
            with pytest.raises(PeerLostError, match=r"lost the orchestrator at .*collective serve"):
                work.wait(15)
        guest.close().wait(15)


def test_status_shows_the_guests_the_holders_and_the_depths(party, capsys):
    client = party.here().client
    ahead, behind = party.guest("ahead"), party.guest("behind")
    for guest in behind, ahead:
        client.topic("policy").publish(np.ones(3)).wait()
        guest.topic("policy").get().wait()
    for _ in range(4):
        behind.queue("rollouts").put(np.zeros(1000, np.uint8)).wait()
    client.queue("rollouts").get().wait()
    eventually(lambda: party.status()["queues"]["rollouts"]["depth"] == 3)
    code, out, _ = invoke(capsys, "status", party.options["address"])
    lines = [line.strip() for line in out.splitlines()]
    assert code == 0 and f"guest ahead: pid {os.getpid()} on {os.uname().nodename}" in lines
    for line in [
        "topic policy: version 2",
        "version 2 is held by ahead, node 0",
        "version 1 is held by behind",
        "queue rollouts: depth 3 (3,000 bytes), got by node 0",
        "3 at behind",
    ]:
        assert line in lines
    job = json.loads(invoke(capsys, "status", party.options["address"], "--json")[1])["jobs"][
        "default"
    ]
    assert job["topics"]["policy"]["subscribers"] == {"ahead": 2, "behind": 1}
    client.close().wait()
    out = invoke(capsys, "status", party.options["address"])[1]
    assert out.startswith(f"job default at {party.options['address']}: guests only\n")
