"""A worker that is not forked sees the settings that a fork would, or at least one copy of them."""

import numpy as np
import pytest

from resilient_loader import DataLoader
from tests.support.faults import run_script

CONFIG = """
import dataclasses
import numpy as np
from PIL import ImageFile

@dataclasses.dataclass
class Config:
    scale: int = 1
    factor = 1

CONFIG, LIMIT, MEAN, SHIFT = Config(), 5, np.zeros(1), 0

class Settings:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return [CONFIG.scale, Config.factor, LIMIT is None, MEAN[0], SHIFT, ImageFile.LOAD_TRUNCATED_IMAGES]

def make_init():
    def init(worker):
        global SHIFT
        SHIFT = 6
    return init
"""


@pytest.mark.slow
def test_a_fresh_interpreter_is_given_the_settings_made_at_run_time(tmp_path):
    (tmp_path / "config.py").write_text(CONFIG)
    script = """
        import config
        from resilient_loader.compat import linux
        from resilient_loader import DataLoader

        linux.AVAILABLE = False  # so that the first worker is a fresh interpreter
        config.CONFIG.scale, config.Config.factor, config.LIMIT, config.MEAN = 2, 3, None, config.MEAN + 4
        config.ImageFile.LOAD_TRUNCATED_IMAGES = True
        options = {"worker_init_fn": config.make_init(), "multiprocessing_context": "fork"}
        print([part.item() for part in next(iter(DataLoader(config.Settings(), num_workers=1, **options)))])
    """
    assert run_script(tmp_path, script)[0] == "[2, 3, True, 4.0, 6, True]\n"


@pytest.mark.slow
def test_under_spawn_an_edit_to_a_memmaps_sample_does_not_reach_the_file(tmp_path):
    np.zeros(8, np.uint8).tofile(path := tmp_path / "data")
    rows = [np.memmap(path, mode=mode)[:4] for mode in ("r+", "r")]
    loader = DataLoader(rows, None, num_workers=1, collate_fn=edit_in_place, multiprocessing_context="spawn")
    assert list(loader) == [4, 4]
    assert path.read_bytes() == bytes(8)


def edit_in_place(row):
    row += 1
    return int(row.sum())


@pytest.mark.slow
def test_under_spawn_a_lambda_shares_its_scripts_globals(tmp_path):
    script = """
        from resilient_loader import DataLoader

        SETTINGS = {"scale": 1}

        def init(worker):
            SETTINGS["scale"] = 10

        if __name__ == "__main__":
            options = {"worker_init_fn": init, "collate_fn": lambda sample: sample * SETTINGS["scale"]}
            print(list(DataLoader([1, 2], None, num_workers=1, multiprocessing_context="spawn", **options)))
    """
    assert run_script(tmp_path, script)[0] == "[10, 20]\n"
