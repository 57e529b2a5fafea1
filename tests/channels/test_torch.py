"""torch's tensors and sharded models in topics and queues, on the CPU."""

import ml_dtypes
import numpy as np
import pytest

from collective import CollectiveTimeoutError, UsageError
from tests.channels.kit import Party, same
from tests.processes import eventually

torch = pytest.importorskip("torch", reason="needs the torch extra")

from tests.channels import sharded  # noqa: E402
from tests.channels.sharded import Model, Ranks  # noqa: E402

SQUARE = [[0, 1], [2, 3]]


@pytest.fixture(scope="module")
def party():
    with Party() as party:
        yield party


@pytest.fixture(scope="module")
def ranks(party):
    with Ranks(party, 4) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def guest(party):
    return party.guest("subscriber")


@pytest.fixture(scope="module")
def trainer(party):
    return party.guest("trainer")


@pytest.fixture
def name(request):
    """The tests share one job, in which each has a topic and a queue of its own."""
    return request.node.name


def bits(tensor):
    return tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def described(value):
    """What is equal for two values exactly if their tensors have the same bits."""
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list):
        return list(map(described, value))
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, hash(bits(value))
    return value


def cast(state, dtype):
    return {key: x.to(dtype) if x.is_floating_point() else x for key, x in state.items()}


def distinct_bytes(state):
    return sum(x.nbytes for key, x in state.items() if key != "head.weight")


def is_tied(state):
    return state["head.weight"].data_ptr() == state["embedding.weight"].data_ptr()


def build(ranks, mesh, function, *arguments):
    """Return the mesh's ranks, once each holds its part of a value."""
    ranks.do(sharded.use_mesh, mesh)
    ranks.do(function, *arguments, on=(members := np.ravel(mesh).tolist()))
    return members


def refusal(answer):
    assert type(answer) is UsageError, answer
    return str(answer)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, "bfloat16", torch.float16], ids=repr)
def test_a_state_dict_arrives_tied_with_the_bits_of_torchs_own_cast(
    party, trainer, guest, name, dtype
):
    state = Model().state_dict()
    trainer.topic(name).publish(state, dtype=dtype).wait()
    got = guest.topic(name).get().wait().value
    wanted = cast(state, torch.bfloat16 if dtype == "bfloat16" else dtype)
    assert described(got) == described(wanted) and is_tied(got)
    assert party.received("subscriber", name) < 1.03 * distinct_bytes(wanted)
    Model(1).load_state_dict(got)


@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.float64], ids=str)
def test_every_kind_of_number_is_rounded_as_torch_rounds_it(trainer, name, source):
    # Each bfloat16 is followed by the float32s that lie at and around the tie with the next one.
    words = (np.arange(1 << 16, dtype=np.uint32) << 16)[:, None] + [0, 0x7FFF, 0x8000, 0x8001]
    x = torch.from_numpy(words.astype(np.uint32).view(np.float32)).to(source)
    trainer.topic(name).publish([x, x.T], dtype=torch.bfloat16).wait()
    for got, given in zip(trainer.topic(name).get().wait().value, [x, x.T], strict=True):
        # A NaN's payload differs even among torch's own kernels.
        assert torch.equal(got.isnan(), nans := given.isnan())
        assert bits(got[~nans]) == bits(given.bfloat16()[~nans])


def test_a_model_is_updated_in_place_through_its_state_dict(trainer, guest, name):
    source, model, topic = Model(0), Model(1), guest.topic(name)
    source(tokens := torch.arange(8))
    trainer.topic(name).publish(source.state_dict()).wait()
    assert topic.get(out=(out := model.state_dict())).wait().value is out
    assert described(model.state_dict()) == described(source.state_dict())
    assert torch.equal(model(tokens), source(tokens)) and is_tied(model.state_dict())

    trainer.topic(name).publish(source.state_dict(), dtype="bfloat16").wait()
    before = described(model.state_dict())
    with pytest.raises(UsageError, match=r"is float32.* is bfloat16.*Nothing was changed"):
        topic.get(out=model.state_dict()).wait()
    assert described(model.state_dict()) == before
    topic.get(out=(model := Model(1).bfloat16()).state_dict()).wait()
    assert described(model.state_dict()) == described(source.bfloat16().state_dict())


def test_updates_reuse_the_memory_of_tensors_that_they_still_own(trainer, guest, name):
    updates, seen = guest.topic(name).updates(), []
    for version in range(5):
        trainer.topic(name).publish(state := Model(version).state_dict()).wait()
        seen.append(next(updates).value)
        assert described(seen[-1]) == described(state) and is_tied(seen[-1])
    assert len({state["head.weight"].data_ptr() for state in seen}) == 2


@pytest.mark.parametrize("rows", [2, 20_000], ids=["short", "long"])
def test_tensors_in_a_queue_arrive_as_tensors_of_their_own(trainer, guest, name, rows):
    x = torch.randn(rows, 3)
    dense = {"x": x, "again": x, "half": x.bfloat16(), "mask": x > 0, "loss": x.sum()}
    others = {"strided": x.T, "float8": x.to(torch.float8_e5m2), "grad": x.clone().requires_grad_()}
    for item in dense, others:
        wanted = described(item)
        trainer.queue(name).put(item).wait()
        x.neg_()
        got = guest.queue(name).get().wait()
        assert described(got) == wanted
        assert len({tensor.data_ptr() for tensor in got.values()}) == len(got)


def test_a_subscriber_without_torch_gets_numpy_arrays(party, trainer, ranks, name):
    worker = party.worker(prelude="import sys; sys.modules['torch'] = None\n")
    members = build(ranks, [0, 1], sharded.fsdp)
    ranks.do(sharded.publish, name, dtype="bfloat16", on=members)
    got = worker.do(f"answer = guest.topic({name!r}).get().wait().value")
    assert got["head.weight"] is got["embedding.weight"]
    assert got["up.weight"].dtype == ml_dtypes.bfloat16
    wanted = cast(Model().state_dict(), torch.bfloat16)
    assert {key: x.tobytes() for key, x in got.items()} == {k: bits(x) for k, x in wanted.items()}
    for x in torch.arange(3.0), torch.arange(50_000.0):
        trainer.queue(name).put([x]).wait()
        assert same(worker.do(f"[answer] = guest.queue({name!r}).get().wait()"), x.numpy())


@pytest.mark.parametrize(
    "mesh, how, versions, dtype",
    [
        ([0, 1], sharded.fsdp, [None, None], torch.bfloat16),
        ([1, 2, 3], sharded.fsdp, [0, 7], None),
        ([0, 1], sharded.fsdp_by_columns, [3, None], None),
        (SQUARE, sharded.fsdp, [None, 5], None),
        (SQUARE, sharded.fsdp_and_tp, [None, None], torch.bfloat16),
    ],
    ids=["FSDP on 2", "FSDP on 3", "Shard(1)", "HSDP", "FSDP and TP"],
)
def test_a_sharded_model_arrives_whole_once_all_ranks_have_published(
    party, ranks, guest, name, mesh, how, versions, dtype
):
    members, topic = build(ranks, mesh, how), guest.topic(name)
    last, costs = None, []
    for version in versions:
        number = (last or 0) + 1 if version is None else version
        wanted = cast(ranks.do(sharded.gathered, on=members)[0], dtype)
        # One rank publishes while the others idle, so a collective among them could never end.
        for rank in reversed(members):
            with pytest.raises(CollectiveTimeoutError, match=r"no version .*had been published"):
                topic.get(after=last, timeout=0).wait()
            assert ranks.do(sharded.publish, name, version, dtype=dtype, on=[rank]) == [number]
        update, last = topic.get(after=last).wait(), number
        assert update.version == number
        assert described(update.value) == described(wanted) and is_tied(update.value)
        costs.append(party.received("subscriber", name) - sum(costs))
        ranks.do(sharded.learn, on=members)
    # Replicas and tied tensors have travelled once, and after that only what training changed.
    assert 1 <= costs[0] / distinct_bytes(wanted) < 1.06 and costs[1] < 0.2 * costs[0]
    assert [party.received(f"trainer {rank}", name) for rank in members] == [0] * len(members)
    topic.get(out=(model := Model(1).to(dtype)).state_dict()).wait()
    assert described(model.state_dict()) == described(wanted)


def test_any_placements_give_the_full_tensors(ranks, guest, name):
    members = build(ranks, SQUARE, sharded.odd_placements)
    assert ranks.do(sharded.publish, name, on=members) == [1] * 4
    wanted = ranks.do(sharded.gathered, on=members)[0]
    assert described(guest.topic(name).get().wait().value) == described(wanted)


@pytest.mark.parametrize("rank", [0, 1])
def test_tensors_that_share_memory_on_only_one_rank_are_not_tied(ranks, guest, name, rank):
    members = build(ranks, [0, 1], sharded.tied_on_one_rank, rank)
    ranks.do(sharded.publish, name, on=members)
    wanted = ranks.do(sharded.gathered, on=members)[0]
    assert described(guest.topic(name).get().wait().value) == described(wanted)


@pytest.mark.parametrize("explicit", [True, False], ids=["explicit", "default"])
@pytest.mark.parametrize("lead", [3, 10])
def test_one_rank_may_run_several_versions_ahead(ranks, guest, name, lead, explicit):
    ranks.do(sharded.use_mesh, [1, 2, 3])
    steps, topic, seen = list(range(1, lead + 1)), guest.topic(name), []
    assert ranks.do(sharded.publish_steps, name, steps, explicit, on=[2]) == [steps]
    for step in steps:
        assert ranks.do(sharded.publish_steps, name, [step], explicit, on=[1, 3]) == [[step]] * 2
        update = topic.get().wait()
        assert update.value["w"].tolist() == [update.version] * 6 and update.value["rank"] == 1
        seen.append(update.version)
    assert seen == [step if step > lead - 3 else 1 for step in steps]


def test_the_last_whole_version_outlives_a_rank(name):
    with Party() as party, Ranks(party, 2, as_nodes=True) as ranks:
        early, late = (party.guest(each).topic(name) for each in ("early", "late"))
        ranks.do(sharded.use_mesh, [0, 1])
        ranks.do(sharded.publish_steps, name, [1], False)
        assert early.get().wait().version == 1
        ranks.processes[1].kill()
        eventually(lambda: len(party.status()["topics"][name]["processes"]) == 2)
        assert ranks.do(sharded.publish_steps, name, [2], False, on=[0]) == [[2]]
        update = late.get().wait()
        assert update.version == 1 and update.value["w"].tolist() == [1] * 4
        with pytest.raises(CollectiveTimeoutError, match="no version above 1 had been published"):
            late.get(after=1, timeout=0).wait()


@pytest.mark.parametrize("listed", [False, True], ids=["alone", "in a list of scalars"])
def test_a_partial_dtensor_is_refused(ranks, name, listed):
    members = build(ranks, [0, 1], sharded.partial, listed)
    for answer in ranks.do(sharded.publish, name, on=members):
        assert "a DTensor is a partial sum; call redistribute()" in refusal(answer)


def test_a_shard_of_the_wrong_size_or_from_outside_the_mesh_is_refused(ranks, name):
    ranks.do(sharded.use_mesh, [0, 1])
    ranks.do(sharded.too_short, on=[0, 2])
    inside, outside = map(refusal, ranks.do(sharded.publish, name, on=[0, 2]))
    assert "local shard is not the size that its mesh gives" in inside
    assert "this rank is not in the mesh" in outside


def test_ranks_with_different_values_make_no_version_and_can_go_on(ranks, guest, name):
    members = build(ranks, [0, 1], sharded.counting, 1)
    ranks.do(sharded.counting, 1, rows=3, on=[1])
    assert ranks.do(sharded.publish, name, on=[0]) == [1]
    [answer] = ranks.do(sharded.publish, name, on=[1])
    assert "another process's version 1 has other keys, shapes or dtypes" in refusal(answer)
    assert ranks.do(sharded.publish_steps, name, [2], False, on=members) == [[2]] * 2
    assert guest.topic(name).get().wait().value["w"].tolist() == [2] * 4


def test_a_dtensor_in_out_or_in_a_queue_is_refused(ranks, name):
    build(ranks, [0, 1], sharded.counting, 1)
    for function, where in (sharded.get_into, "out"), (sharded.put, "value"):
        text = refusal(*ranks.do(function, name, on=[0]))
        assert f"{where}['w']: only publish takes a DTensor" in text and "full_tensor()" in text
