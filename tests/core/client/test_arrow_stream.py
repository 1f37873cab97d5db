import polars as pl
import pyarrow as pa
import pytest

from clickodds.client.arrow_stream import encode_arrow_stream

TEXTS = [f"{state} text, too long to be inline" for state in ("private", "public", "private too")]


@pytest.mark.parametrize("data_type", [pl.String, pl.Categorical, pl.Enum(TEXTS), pl.Binary])
@pytest.mark.parametrize(
    "wrap_column", [lambda column: column, pl.concat_list, pl.concat_arr, pl.struct], ids=range(4)
)
def test_sliced_frame_is_serialized_without_the_other_rows(data_type, wrap_column):
    frame = pl.DataFrame({"a": TEXTS}).select(wrap_column(pl.col("a").cast(data_type)))
    for subset in (frame[1:2], frame.filter(pl.int_range(3) == 1), pa.table(frame)[1:2]):
        body = encode_arrow_stream(subset)
        assert b"private" not in body
        assert pa.ipc.open_stream(body).read_all().to_pylist() == frame[1:2].to_dicts()
