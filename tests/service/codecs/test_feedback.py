import tracemalloc

import pytest

from clickodds.errors import InputError, TooLargeError
from clickodds_service.codecs.feedback import MAX_FEEDBACK_EVENTS, decode_feedback_request


def build_body(event, event_count):
    return b'{"events": [ %b ]}' % b" , ".join([event] * event_count)


def test_event_limit_is_enforced_before_decoding():
    event = b'{"title": "a,\\"]", "tags": [1, 2]}'
    events = decode_feedback_request(build_body(event, MAX_FEEDBACK_EVENTS))
    assert (len(events), bytes(events[-1])) == (MAX_FEEDBACK_EVENTS, event)
    with pytest.raises(TooLargeError):
        decode_feedback_request(build_body(event, MAX_FEEDBACK_EVENTS + 1))
    body = build_body(b"0", 1_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(TooLargeError):
            decode_feedback_request(body)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(body)
    finally:
        tracemalloc.stop()


def test_events_must_be_a_list():
    with pytest.raises(InputError, match="a list of events"):
        decode_feedback_request(b'{"events": {}}')
