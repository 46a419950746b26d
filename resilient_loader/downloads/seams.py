"""The patches that hand each client's downloads to the mender. They are in place while a fetcher is open."""

import threading

from resilient_loader.compat.patches import Patch, Patches
from resilient_loader.downloads import aiohttp, http_client, httpx, mender, programs

SEAMS = Patches(
    lambda: (
        *(patch for seam in (http_client, httpx, aiohttp, programs) for patch in seam.patches()),
        Patch(threading.Thread, "start", mender.inherit),
    )
)
