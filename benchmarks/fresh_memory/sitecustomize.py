"""Makes `raw` restore into memory that it has not touched, as every real restore must.

That is the limit for a restore. The benchmark puts this folder on the ranks' PYTHONPATH.
"""

import sys

if "hpcckpt.ranks" in sys.orig_argv:
    from hpcckpt.engines.raw import run

    run.touch_pages = lambda shard: None
