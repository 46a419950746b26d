"""Three epochs over one copy of a stream, which may remember the earlier ones, against torch's faultless three."""

from torch.utils import data

from resilient_loader import DataLoader
from tests.support.faults import NO_FAULTS, kill, reset, run
from tests.support.resuming import Moment, check_resumes

LOADERS = {"no workers": {}, "persistent": {"num_workers": 1, "persistent_workers": True}}
RECOVERIES = [("no workers", reset), ("persistent", reset), ("persistent", kill)]


def check_passes(make, loader, faults, **options):
    """`make(faults)` builds the stream. The faults strike in every epoch."""
    ours = DataLoader(make(faults), backoff=0, **LOADERS[loader], **options)

    class Rearming:
        def __iter__(self):
            yield from ours
            assert faults.struck()
            faults.rearm()

    assert run(Rearming(), epochs=3) == run(data.DataLoader(make(NO_FAULTS), **LOADERS[loader], **options), epochs=3)


def check_resumed_passes(make, loader, **options):
    moments = [Moment(0, 3), Moment(1, None), Moment(1, 0), Moment(1, 3), Moment(2, None)]
    check_resumes(lambda cls: cls(make(NO_FAULTS), **LOADERS[loader], **options), moments, epochs=3)
