"""`concurrency` walks the dataset some ten times in an epoch, and must not take a pipeline of transforms for one."""

import os

import pytest

from resilient_loader import ordered
from resilient_loader.resources.object_graph import ObjectGraph
from tests.support.faults import Indexed

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
albumentations = pytest.importorskip("albumentations")


def test_the_search_for_unshareable_handles_does_not_read_all_of_albumentations():
    dataset = Indexed(1, int)
    dataset.transform = ordered(albumentations.Compose([albumentations.HorizontalFlip()]))
    graph = ObjectGraph({"dataset": dataset})
    usual = len(graph.nodes)
    graph.follow_installed_datasets()
    assert len(graph.nodes) < 2 * usual
