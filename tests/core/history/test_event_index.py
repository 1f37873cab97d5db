import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds import InputError
from clickodds.history.event_index import AGE_SIGNAL, FIRST_FEEDBACK_SIGNAL, PRESENCE_SIGNAL
from clickodds.inputs.python_reader import read_rows

EVENT_LISTS = st.lists(
    st.fixed_dictionaries(
        {
            "user": st.integers(0, 2),
            "item": st.integers(0, 5),
            "timestamp": st.integers(0, 6),
            "like": st.booleans(),
        }
    ),
    min_size=1,
    max_size=40,
)


@pytest.fixture(scope="module")
def history_encoder(attention_predictor):
    return attention_predictor.scorer.history


def read_events(history_encoder, rows):
    reader = history_encoder.event_reader
    return [reader.read_events(raw_batch) for raw_batch in read_rows(reader.encoder, rows)]


def index_and_query(history_encoder, rows, query_rows):
    """Return the event index of `rows` and the windows of `query_rows`."""
    event_index = history_encoder.build_event_index(read_events(history_encoder, rows))
    (query,) = read_events(history_encoder, query_rows)
    return event_index, event_index.find_windows(query.users, query.times)


def get_identity(row):
    return row["user"], row["timestamp"], row["item"]


@given(rows=EVENT_LISTS)
def test_history_contains_the_users_strictly_earlier_events(history_encoder, rows):
    event_index, windows = index_and_query(history_encoder, rows, rows)
    histories = event_index.gather_histories(windows, 40)
    last_indices = {get_identity(row): index for index, row in enumerate(rows)}
    for row, (start, end), signals in zip(rows, windows, histories.signals, strict=True):
        expected = [
            index
            for (user, time, _), index in last_indices.items()
            if user == row["user"] and time < row["timestamp"]
        ]
        latest_first = event_index.order[start:end][::-1].tolist()
        event_count = len(expected)
        assert sorted(latest_first) == sorted(expected)
        assert signals[:, PRESENCE_SIGNAL].sum() == event_count
        liked = {get_identity(other) for other in rows if other["like"]}
        likes = [get_identity(rows[index]) in liked for index in latest_first]
        assert signals[:event_count, FIRST_FEEDBACK_SIGNAL].tolist() == likes
        assert (np.diff(signals[:event_count, AGE_SIGNAL]) >= 0).all()
        assert not signals[event_count:].any()


@given(rows=EVENT_LISTS, rng=st.randoms())
def test_histories_do_not_depend_on_arrival_order(history_encoder, rows, rng):
    rows = [row | rng.choice([{}, {"title": "soup"}, {"title": "song"}]) for row in rows]
    results = []
    for arrival_order in (rows, rng.sample(rows, len(rows))):
        event_index, windows = index_and_query(history_encoder, arrival_order, rows)
        results.append(event_index.gather_histories(windows, 3))
    expected, actual = results
    assert np.array_equal(actual.signals, expected.signals)
    assert np.array_equal(
        actual.item_ids[actual.item_indices], expected.item_ids[expected.item_indices]
    )


def test_index_memory_is_independent_of_history_length(history_encoder, train_events):
    (events,) = read_events(history_encoder, train_events)
    # Load the kernels first, so that their allocations are not measured.
    history_encoder.build_event_index([events]).find_windows(events.users, events.times)
    tracemalloc.start()
    event_index = history_encoder.build_event_index([events])
    windows = event_index.find_windows(events.users, events.times)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(windows) == len(train_events)
    assert allocated_bytes < 64 * len(train_events)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(1, 1), ("1.0", 1), (True, 1), ("TRUE", 1), ("yes", 1), (0, 0), (-1, 0), (None, 0), ("no", 0)],
)
def test_feedback_flags_accept_common_boolean_forms(history_encoder, value, expected):
    (events,) = read_events(history_encoder, [{"hide": value}])
    assert events.flags.tolist() == [[False, expected]]


def test_non_boolean_feedback_flag_is_rejected(history_encoder):
    with pytest.raises(InputError, match="row 1, field 'like': '4' is not a feedback flag"):
        read_events(history_encoder, [{"like": 1}, {"like": 4}])


@pytest.mark.parametrize("flags", [{"is_like": 1}, {"like": 0, "hidden": 1}, {"action": "like"}])
def test_flag_under_another_name_is_rejected(attention_predictor, flags):
    row, event = {"user": "ann", "item": 1}, {"user": "ann", "item": 2, "timestamp": 5}
    with pytest.raises(InputError, match=f"row 1, field '{list(flags)[-1]}'.*omits"):
        attention_predictor.predict([row], [event, event | flags])
    complete_event = event | {"like": 1, "hide": 0}
    actual = attention_predictor.predict([row], [complete_event | {"session": "s"}])
    assert actual == attention_predictor.predict([row], [complete_event])
