import sys

from stand_in import build, counting, install

install(build())
from mtgraph.cli import main  # noqa: E402

with counting() as counts:
    code = main()
for kind in "waits", "uploads", "unpinned":
    for line, count in getattr(counts, kind).most_common():
        print(f"{count:>7} {kind:<8} {line}", file=sys.stderr)
sys.exit(code)
