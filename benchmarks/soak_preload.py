"""What every builder of the S3 soak would load for itself, which takes longer than its small build."""

import gc
import importlib
import pkgutil

import botocore.loaders
import botocore.session

import shardwright

for module in pkgutil.walk_packages(shardwright.__path__, "shardwright."):
    if module.name.split(".")[1] in ("cli", "core", "engine", "formats", "sources") and "hub" not in module.name:
        importlib.import_module(module.name)
for name in ("pandas", "pyarrow.compute", "pyarrow.parquet", "shardwright.executors.pool"):
    importlib.import_module(name)
shardwright.Recipe(inputs="raw", output={"path": "out"})  # pydantic builds its validators on first use

# botocore parses its description of S3 anew for each session.
loader = botocore.loaders.Loader()
botocore.session.create_loader = lambda *_: loader
botocore.session.Session().create_client("s3")
gc.freeze()
