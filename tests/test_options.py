"""`Options` has each option's default, check and help text. What repeats them must agree."""

import ast
import inspect
import json
import re
from collections import UserList

import pytest
import torch

from resilient_loader import DataLoader, StatefulDataLoader, __main__, total_stats
from resilient_loader.options import OPTIONS, Options
from tests.support.faults import CHECKOUT

DEFAULTS = {name: spec.default for name, spec in OPTIONS.items()}


def test_the_constructor_adds_exactly_these_keywords_to_torchs():
    torchs = inspect.signature(torch.utils.data.DataLoader.__init__).parameters
    ours = inspect.signature(DataLoader.__init__).parameters
    assert {name: ours[name].default for name in ours.keys() - torchs.keys()} == DEFAULTS


@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("name", OPTIONS)
def test_each_keyword_reaches_its_check(cls, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be"):
        cls(range(4), **{name: "nonsense"})


def test_the_manual_lists_each_option_with_its_default():
    table = (CHECKOUT / "docs" / "options.md").read_text().partition("| Keyword | Default |")[2].partition("\n\n")[0]
    listed = {}
    for names, defaults in re.findall(r"^\| (`.*?`) \| (`.*?`) \|", table, re.MULTILINE):
        listed.update(
            zip(re.findall("`(.*?)`", names), ast.literal_eval(f"[{defaults.replace('`', '')}]"), strict=True)
        )
    assert listed == DEFAULTS


def test_the_command_line_keeps_its_released_flags():
    flags = set(re.findall(r"--[a-z-]+", __main__._parser().format_usage()))
    released = "max-attempts backoff max-backoff watchdog-timeout max-restarts max-worker-memory no-isolate"
    assert flags >= {f"--{flag}" for flag in released.split()}


def test_an_option_that_takes_a_list_takes_any_sequence():
    loader = DataLoader(range(4), keep_shared=UserList([UserList(["127.0.0.1", 80])]), retry_on=UserList([KeyError]))
    assert Options.of(loader).keep_shared == (("127.0.0.1", 80),)
    assert len(list(loader)) == 4


@pytest.mark.parametrize("name", ["keep_shared", "retry_on"])
@pytest.mark.parametrize("text", ["", b""])
def test_text_is_not_a_list(name, text):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        DataLoader(range(4), **{name: text})


def test_hedge_is_refused_without_concurrency():
    with pytest.raises(ValueError, match="set concurrency"):
        DataLoader(range(4), hedge=True)


@pytest.mark.slow
def test_stats_count_all_lost_samples_and_turn_into_json():
    before = total_stats().lost
    evens = dict.fromkeys(range(0, 2400, 2), 0)
    loader = DataLoader(evens, 100, sampler=range(2400), on_error="skip", max_failure_rate=1)
    list(loader)
    numbers = json.loads(json.dumps(loader.stats.as_dict()))
    assert numbers.pop("wait_seconds") > 0
    assert numbers == {"samples": 1200, "retries": 0, "stalls": 0, "restarts": 0, "lost": 1200, "hedges": 0}
    assert total_stats().as_dict()["lost"] == before + 1200
