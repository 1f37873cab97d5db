import pytest

from clickodds.filesystem import commit_directory, create_staging_directory, write_atomically


@pytest.mark.parametrize("durable", [False, True])
def test_write_atomically_replaces_file_only_on_success(tmp_path, durable):
    path = tmp_path / "state.json"
    path.write_text("old")
    with pytest.raises(RuntimeError), write_atomically(path, durable=durable) as temporary_path:
        temporary_path.write_text("partial")
        raise RuntimeError
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")

    with write_atomically(path, durable=durable) as temporary_path:
        temporary_path.write_text("new")
        assert path.read_text() == "old"
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "new")


def test_commit_directory_does_not_overwrite_destination(tmp_path):
    destination = tmp_path / "version"
    with create_staging_directory(tmp_path) as staging_directory:
        (staging_directory / "file").write_text("first")
        commit_directory(staging_directory, destination, durable=True)
    with pytest.raises(OSError), create_staging_directory(tmp_path) as staging_directory:
        (staging_directory / "file").write_text("second")
        commit_directory(staging_directory, destination)
    assert list(tmp_path.iterdir()) == [destination]
    assert (destination / "file").read_text() == "first"
