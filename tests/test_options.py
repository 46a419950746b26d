"""`Options` has each option's default, check and help text. What repeats them must agree."""

import ast
import inspect
import re

import pytest
import torch

from resilient_loader import DataLoader, StatefulDataLoader, __main__
from resilient_loader.options import OPTIONS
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
