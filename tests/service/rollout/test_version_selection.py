import shutil

import pytest

from clickodds.errors import NotFoundError
from clickodds_service.repository.factory import create_local_storage
from clickodds_service.repository.rollout_state import Canary, Rollout
from clickodds_service.rollout.version_selection import resolve_initial_rollout
from tests.support.random_model import add_version


def test_initial_rollout_drops_deleted_versions_or_explains_recovery(tmp_path):
    live, candidate, rolled_back = (add_version(tmp_path, seed) for seed in range(3))
    storage = create_local_storage("ctr", tmp_path, tmp_path / ".service")
    rollout = Rollout.create_initial(live).with_changes(
        canary=Canary(version=candidate, share=0.1), shadow=candidate, newest=rolled_back
    )
    storage.rollouts.update_rollout(lambda _: rollout)
    assert resolve_initial_rollout(storage) == rollout
    shutil.rmtree(tmp_path / candidate)
    assert resolve_initial_rollout(storage).versions == {live}
    shutil.rmtree(tmp_path / live)
    retrained = add_version(tmp_path)
    with pytest.raises(NotFoundError, match=r"is missing.*delete rollout\.json"):
        resolve_initial_rollout(storage)
    shutil.rmtree(tmp_path / rolled_back)
    assert resolve_initial_rollout(storage).live == retrained


def test_restart_selects_the_newest_version_unless_its_label_differs(tmp_path):
    storage = create_local_storage("ctr", tmp_path, tmp_path / ".service")
    for seed in range(2):
        version = add_version(tmp_path, seed)
        assert resolve_initial_rollout(storage).live == version
    add_version(tmp_path, labels=("conversion",))
    assert resolve_initial_rollout(storage).live == version
