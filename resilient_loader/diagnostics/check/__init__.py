"""`check(loader)`: read the data once, without training, and say what is wrong with it.

`run` reads a copy of the loader (`epoch`) with the usual iterators (`scan`). Their fetchers (`fetchers`) answer with a
`BatchScan` in the place of each batch. `shapes`, `sharding`, `draws` and `memory` each take one kind of measurement in
the worker and judge it in the main process, and `holdings` looks at the dataset's attributes. `causes` puts a
failure into words, `findings` gathers it all, and `report` prints it.
"""

from resilient_loader.diagnostics.check.report import CheckReport
from resilient_loader.diagnostics.check.run import check

__all__ = ["CheckReport", "check"]
