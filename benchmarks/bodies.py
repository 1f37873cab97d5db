"""Encoders and decoders for the Arrow, Open Inference Protocol and OpenRTB routes.

An encoder returns a body and its headers. `frame` is a Polars frame with the model's columns.
"""

import struct

import msgspec
import numpy as np
import pyarrow as pa

JSON_HEADERS = {"Content-Type": "application/json"}
ARROW_HEADERS = {"Content-Type": "application/vnd.apache.arrow.stream"}
_USER_AGENT = "Mozilla/5.0 ({}) AppleWebKit/537.36 (KHTML, like Gecko) {}/120.0.0.0"


def encode_arrow_body(frame, compression=None):
    """Encode a request for /v1/predict/batch."""
    table, sink = pa.table(frame), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes(), ARROW_HEADERS


def decode_arrow_scores(response):
    return pa.ipc.open_stream(response.content).read_all()["probability"].to_numpy()


def _pack_column(column):
    if column.dtype.is_integer():
        return column.to_numpy().astype("<i8").tobytes()
    return b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, column))


def encode_v2_body(frame, binary=True):
    """Encode a request for /v2/models/NAME/infer. tritonclient sends the binary form."""
    inputs, binary_data = [], b""
    for column in frame:
        datatype = "INT64" if column.dtype.is_integer() else "BYTES"
        inputs.append({"name": column.name, "shape": [len(column)], "datatype": datatype})
        if binary:
            binary_data += (packed := _pack_column(column))
            inputs[-1]["parameters"] = {"binary_data_size": len(packed)}
        else:
            inputs[-1]["data"] = column.to_list()
    header = msgspec.json.encode({"inputs": inputs, "parameters": {"binary_data_output": binary}})
    return header + binary_data, {
        "Inference-Header-Content-Length": str(len(header))
    } if binary else JSON_HEADERS


def decode_v2_scores(response):
    if length := response.headers.get("Inference-Header-Content-Length"):
        return np.frombuffer(response.content[int(length) :], "<f4")
    return response.json()["outputs"][0]["data"]


def encode_openrtb_body(row, candidates=None):
    """Encode a typical bid request for /v1/openrtb from a row in iPinYou format."""
    banner = {"w": int(row["slotwidth"]), "h": int(row["slotheight"]), "pos": 1, "battr": [13, 14]}
    bid_floor = float(row["slotprice"]) / 100
    request = {
        "id": "80ce30c53c16e6ede735f123ef6e3236",
        "at": 1,
        "tmax": 1000,
        "timestamp": 1_700_000_000,  # A fixed time makes the scores reproducible.
        "cur": ["USD"],
        "bcat": ["IAB25", "IAB7-39", "IAB8-18"],
        "imp": [{"id": "1", "tagid": row["slotid"], "bidfloor": bid_floor, "banner": banner}],
        "site": {
            "id": "102855",
            "domain": row["domain"],
            "cat": ["IAB3-1"],
            "page": f"https://example.com/{row['domain']}/articles/1234.html",
            "publisher": {"id": "8953", "name": "Example", "domain": "example.com"},
        },
        "device": {
            "ua": _USER_AGENT.format(*row["useragent"].split("_")),
            "ip": row["IP"].replace("*", "7"),
            "geo": {"country": "USA", "region": "CA", "city": "Fresno", "utcoffset": -480},
            "devicetype": 2,
            "language": "en",
        },
        "user": {"id": "55816b39711f9b5a", "data": [{"id": "6", "segment": [{"id": "1234"}]}]},
    }
    return msgspec.json.encode(
        request | ({"candidates": candidates} if candidates else {})
    ), JSON_HEADERS


def decode_openrtb_scores(response):
    return [score for imp in response.json()["imp"] for score in imp["probabilities"]]
