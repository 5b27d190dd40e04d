# `dagster dev` loads the recipes that SHARDWRIGHT_RECIPES names, or else the bundled example.
load_from:
  - python_module:
      module_name: shardwright.pipelines.definitions
      location_name: shardwright
