"""The embedded cluster's head: leaves its address in a file, and lives until stdin closes.

A process of its own starts while the driver loads the model, can have a private home without
disturbing the user's code, and notices even a driver that is killed.
"""

import json
import shutil
import sys
from pathlib import Path

import ray

from landscape_service.workers.ray_internals import start_head


def main() -> None:
    folder, options = sys.argv[1], json.loads(sys.argv[2])
    start_head(folder, include_dashboard=False, log_to_driver=False, **options)
    partial = Path(folder, "address.partial")
    partial.write_text(ray.get_runtime_context().gcs_address or "")
    partial.rename(Path(folder, "address"))
    sys.stdin.read()
    ray.shutdown()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
