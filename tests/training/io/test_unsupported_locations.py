from pathlib import Path

import pytest

from clickodds import InputError
from clickodds_training import train
from clickodds_training.io.files import list_files
from clickodds_training.io.output import open_output_file


def test_url_is_rejected_and_creates_no_local_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="s3:// URLs are not supported"):
        train("log.csv", "s3://bucket/model")
    with pytest.raises(InputError, match="gs://"), open_output_file(Path("gs://bucket/scores.csv")):
        pass
    with pytest.raises(InputError, match="abfs://"):
        list_files(["abfs://container/log.csv"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/00000000000000000000.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "day=1", "*/*.parquet"])
def test_table_directory_is_rejected_by_name(tmp_path, marker, name, pattern):
    for path in (tmp_path / marker, tmp_path / "day=1/part-0.parquet"):
        path.parent.mkdir()
        path.touch()
    with pytest.raises(InputError, match=name):
        list_files([tmp_path / pattern])
