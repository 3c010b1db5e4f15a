import gzip
import json
import shutil
import subprocess
from importlib.metadata import version
from importlib.resources import files

import jsonschema
import pytest
import yaml
from packaging.version import Version
from support import ROOT, SHARED, needs_shared_data

DEPLOY = ROOT / "deploy"


def closed(schema):
    """Kubernetes silently drops unknown keys, so here they are errors."""
    if isinstance(schema, dict):
        schema = {key: closed(value) for key, value in schema.items()}
        if schema.get("type") == "object" and "properties" in schema:
            schema["additionalProperties"] = False
    return schema


@needs_shared_data
def test_the_rayjob_fits_kuberays_schema():
    with gzip.open(SHARED / "rayjob-crd.yaml.gz") as file:
        versions = yaml.load(file, yaml.CSafeLoader)["spec"]["versions"]
    schema = next(v["schema"]["openAPIV3Schema"] for v in versions if v["name"] == "v1")
    job = yaml.safe_load((DEPLOY / "rayjob.yaml").read_text())
    # `jsonschema.validate` would first spend seconds on checking the schema itself.
    jsonschema.Draft202012Validator(closed(schema)).validate(job)
    assert job["spec"]["rayClusterSpec"]["authOptions"]["mode"] == "token"
    assert job["spec"]["rayClusterSpec"]["headGroupSpec"]["serviceType"] == "ClusterIP"


@pytest.mark.skipif(Version(version("ray")) < Version("2.61"), reason="it is for the image's Ray")
def test_the_launcher_file_fits_rays_schema():
    config = yaml.safe_load((DEPLOY / "cluster.yaml").read_text())
    jsonschema.validate(
        config, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    )
    assert all("ImageId" in kind["node_config"] for kind in config["available_node_types"].values())
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_the_slurm_script_passes_shellcheck():
    subprocess.run(["shellcheck", DEPLOY / "slurm.sh"], check=True)
