"""Which message meets which receive request, and which messages there is room to hold."""

import itertools
import random
from dataclasses import dataclass

from collective.actors.matching import MAX_HELD_BYTES, Matching
from collective.calls.receive import Envelope
from collective.protocol.messages import Offer
from collective.values.tree import PLAIN, Layout, TreeSpec

HALF = MAX_HELD_BYTES // 2
_serials = itertools.count(1)


@dataclass(eq=False)
class Receive:
    id: int


def kept(matching, source=1, tag=0, nbytes=8):
    offer = Offer(0, 0, source, 0, tag, Layout(PLAIN, (), nbytes), TreeSpec(()))
    matching.keep(envelope := Envelope(offer, next(_serials)))
    return envelope


def waiting(matching, nbytes):
    matching.make_room(envelope := kept(matching, nbytes=nbytes))
    return envelope


def posted(matching, source, tag=0):
    matching.post(receive := Receive(-next(_serials)), (tag, source))
    return receive


def test_a_request_gets_the_oldest_message_with_its_tag_and_source():
    matching = Matching()
    first, second, _ = kept(matching, 2), kept(matching, 1), kept(matching, 1)
    found = [matching.envelope_for(key) for key in [(0, None), (0, 1), (0, 3), ("0", None)]]
    assert found == [first, second, None, None]


def test_a_message_goes_to_the_oldest_request_whether_or_not_that_names_a_source():
    matching = Matching()
    posted(matching, 2)
    posted(matching, None, tag=1)
    requests = [posted(matching, source) for source in (1, None, 1)]
    envelope = kept(matching)
    for receive in requests:
        assert matching.receive_for(envelope) is receive
        matching.withdraw(receive)
    assert matching.receive_for(envelope) is None


def test_withdrawing_tells_what_a_request_waited_for_only_once():
    matching = Matching()
    receive = posted(matching, None)
    assert [matching.withdraw(receive), matching.withdraw(receive)] == [(0, None), None]


def test_a_message_that_is_put_back_regains_its_place():
    matching = Matching()
    first, second = kept(matching), kept(matching)
    matching.release(first)
    assert matching.envelope_for((0, 1)) is second
    matching.keep(first)
    assert matching.envelope_for((0, 1)) is matching.envelope_for((0, None)) is first


def test_messages_are_held_up_to_the_limit_and_a_release_makes_room_once():
    matching = Matching()
    envelopes = [waiting(matching, HALF) for _ in range(4)]
    assert list(matching.admit()) == envelopes[:2]
    for _ in range(2):
        matching.release(envelopes[0])
    assert list(matching.admit()) == [envelopes[2]]
    assert [envelope.held for envelope in envelopes] == [False, True, True, False]


def test_a_message_for_which_there_is_no_room_holds_up_no_other():
    matching = Matching()
    held, _ = waiting(matching, HALF), waiting(matching, MAX_HELD_BYTES)
    assert list(matching.admit()) == [held]
    small = waiting(matching, 8)
    assert list(matching.admit()) == [small]


def test_releasing_a_message_that_was_not_held_makes_no_room():
    matching = Matching()
    held, first, _ = (waiting(matching, MAX_HELD_BYTES) for _ in range(3))
    assert list(matching.admit()) == [held]
    matching.release(first)
    assert list(matching.admit()) == []


def test_even_an_empty_message_takes_room():
    matching = Matching()
    full = waiting(matching, MAX_HELD_BYTES)
    assert list(matching.admit()) == [full]
    waiting(matching, 0)
    assert list(matching.admit()) == []


def test_a_message_that_is_too_large_already_matched_or_on_its_way_is_not_admitted():
    matching = Matching()
    waiting(matching, MAX_HELD_BYTES + 1)
    matching.release(waiting(matching, 8))
    matched, coming = kept(matching), kept(matching)
    matching.release(matched)
    coming.coming = True
    matching.make_room(matched)
    matching.make_room(coming)
    assert list(matching.admit()) == []


def test_it_matches_as_a_search_of_two_lists_would_and_keeps_no_empty_queue():
    def fits(envelope, key):
        return key[0] == envelope.offer.tag and key[1] in (None, envelope.offer.source)

    choose = random.Random(0).choice
    matching, envelopes, requests = Matching(), [], {}
    for _ in range(1000):
        tag, source = choose([0, 1, "a"]), choose([0, 1, 2])
        if choose([True, False]):
            envelopes.append(envelope := kept(matching, source, tag))
            receive = next((each for each, key in requests.items() if fits(envelope, key)), None)
            assert matching.receive_for(envelope) is receive
        else:
            key = tag, choose([source, None])
            requests[receive := posted(matching, key[1], tag)] = key
            envelope = next((each for each in envelopes if fits(each, key)), None)
            assert matching.envelope_for(key) is envelope
        if envelope and receive:
            envelopes.remove(envelope)
            matching.release(envelope)
            assert matching.withdraw(receive) == requests.pop(receive)
    assert (matching.unexpected, matching.posted) == (set(envelopes), requests)
    assert all([*matching._envelopes._queues.values(), *matching._receives._queues.values()])
