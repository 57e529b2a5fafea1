"""A state reaches the ranks that are behind whole, and a large one comes from several holders."""

import dataclasses
from collections import OrderedDict

import numpy as np
import pytest

import collective
from collective.train import transfer
from collective.train.driving import run_blocking

PIECE = 1 << 16


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(transfer, "_LEAST_PIECE_BYTES", PIECE)
    monkeypatch.setattr(transfer, "_PIECES_PER_PAIR", 100)


@collective.register_type
@dataclasses.dataclass
class Moments:
    first: np.ndarray
    count: int


def state():
    numbers = np.arange(60_000)
    return {
        "dense": numbers.astype(np.float64).reshape(300, 200),
        "strided": numbers.astype(np.float32).reshape(300, 200).T,
        "swapped": numbers.astype(">i4"),
        "odd": (numbers % 7).astype(np.uint8).repeat(3)[:-1],
        "nested": OrderedDict(a=[Moments(numbers * 1j, 3), ("text", None, 2**70)]),
        "small": np.ones(3),
        "names": numbers.astype("U5"),
    }


def hand_over(states, behind):
    """Return each rank's outcome, and the bytes that it has sent."""
    sources = [rank for rank in range(len(states)) if rank not in behind]

    def program(client):
        sent, send = [], client.send

        def counting(message, *args, **options):
            sent.extend(x.nbytes for x in message if isinstance(message, list))
            return send(message, *args, **options)

        client.send = counting
        got = run_blocking(transfer.transfer(client, sources, behind, states[client.rank], None))
        return got, sum(sent)

    return zip(*collective.run(program, devices=len(states)), strict=True)


def same(found, wanted):
    np.testing.assert_equal(vars(found["nested"]["a"][0]), vars(wanted["nested"]["a"][0]))
    assert found["nested"]["a"][1] == wanted["nested"]["a"][1] and list(found) == list(wanted)
    for name in set(wanted) - {"nested"}:
        assert found[name].dtype == wanted[name].dtype.newbyteorder("=")
        np.testing.assert_array_equal(found[name], wanted[name])


def test_the_holders_share_the_sending_and_send_it_once_for_all():
    got, sent = hand_over([state(), None, state(), state(), None], behind=[1, 4])
    same(got[1], state())
    same(got[4], state())
    shares = [sent[rank] for rank in (0, 2, 3)]
    assert max(shares) - min(shares) <= PIECE and sum(shares) == sent[1] > 2e6 and sent[4] == 0


@pytest.mark.parametrize("difference", ["one element", "a shape"])
def test_a_holder_whose_state_differs_leaves_no_trace_in_what_arrives(difference):
    other = state()
    if difference == "a shape":
        other["dense"] = other["dense"].reshape(200, 300) + 1
    else:
        other["dense"].flat[PIECE // 8] = -1
    got, (first, second, _) = hand_over([state(), other, None], behind=[2])
    same(got[2], state())
    assert second == 0 if difference == "a shape" else 0 < first - second <= 2 * PIECE


def test_tensors_arrive_as_tensors():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.randn(200, 300))
    given = [weight, weight.detach().T.bfloat16(), torch.tensor(2.0)]
    (*_, got), _ = hand_over([given, given, None], behind=[2])
    torch.testing.assert_close(got, [each.detach() for each in given], rtol=0, atol=0)
