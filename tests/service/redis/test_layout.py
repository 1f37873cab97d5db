import hashlib
import json

import numpy as np
import pytest

from clickodds.artifacts.bundle import Bundle
from clickodds.errors import BundleError
from clickodds_service.redis.layout import LAYOUT_FORMAT, StorageLayout
from clickodds_service.redis.row_codec import RowCodec
from tests.support.publishing import RedisModelReader
from tests.support.random_model import add_version


def test_format_1_keys_and_records_are_unchanged():
    layout = StorageLayout.parse(
        b'{"format":1,"model":"ctr","version":"20270101-000000-000-0123abcd","rows":100,"width":3,'
        b'"precision":"float16","block_rows":5,"files":{"manifest.json":262081}}'
    )
    rows = np.arange(6, dtype=np.float32).reshape(2, 3)
    records = RowCodec(layout).encode_rows(rows, first_row_id=7)
    assert records.hex() == "0000003c00400000cd6011fd0042004400450000fd7b2ae6"
    assert layout.keys[1] == b"clickodds:ctr:20270101-000000-000-0123abcd:{2}:manifest.json:1"
    assert hashlib.sha256(b" ".join(layout.keys)).hexdigest().startswith("5f12db9a2bdcdac0")


def test_newer_format_raises_upgrade_error(tmp_path, redis_server):
    version = add_version(tmp_path)
    layout = StorageLayout.from_bundle("ctr", Bundle.open(tmp_path), "float32")
    layout_json = json.dumps(layout.model_dump() | {"format": LAYOUT_FORMAT + 1})
    redis_server.client.hset("clickodds:{ctr}:versions", version, layout_json)
    with RedisModelReader(redis_server.url) as reader, pytest.raises(BundleError, match="upgrade"):
        reader.open_embedding_store(version)
