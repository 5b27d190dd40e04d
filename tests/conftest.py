import os

# Nothing that the tests start may call home, or look for a cloud's metadata service.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DAGSTER_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LITDATA_DISABLE_VERSION_CHECK="1",
)

import pytest
from hypothesis import HealthCheck, settings

from support.hub import hub  # noqa: F401
from support.s3 import bucket, secure_bucket  # noqa: F401

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_shard_cache(tmp_path_factory):
    os.environ["SHARDWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("shard-cache"))
