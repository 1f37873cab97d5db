import json
import resource

import pytest

from clickodds_service.observability.log_rotation import RotatingLogWriter


def read_records(directory):
    return [
        json.loads(line) for path in directory.glob("*") for line in path.read_bytes().splitlines()
    ]


def test_rotation_deletes_the_oldest_files_and_keeps_user_files(tmp_path):
    (tmp_path / "predictions-joined.jsonl").write_text("{}\n")
    writers = [RotatingLogWriter(tmp_path, 64_000) for _ in range(2)]
    for index in range(2000):
        writers[index % 2].append_lines(b'{"n": %92d}\n' % index)
    records = read_records(tmp_path)
    assert {} in records and {"n": 1999} in records and {"n": 0} not in records
    assert 600 <= len(records) <= 640 + 2 * 10 + 1


def test_full_disk_leaves_no_partial_line(tmp_path):
    writer = RotatingLogWriter(tmp_path, 2**30)
    writer.append_lines(b"{}\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(OSError, match="no space"):
            writer.append_lines(b'{"city": "too long"}\n')
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_records(tmp_path) == [{}]
