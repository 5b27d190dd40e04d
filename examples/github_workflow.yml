# Builds recipes/docs.yaml, and fails unless the dataset has the digest in recipes/docs.digest.
# Copy it to .github/workflows/. List Shardwright in requirements.txt, with every version pinned.
name: shards
on: [push, pull_request]

jobs:
  build:
    runs-on: ubuntu-latest
    env:
      SHARDWRIGHT_RECIPES: recipes/docs.yaml
      DAGSTER_DISABLE_TELEMETRY: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: pip install -r requirements.txt

      # Any earlier cache will do: what is in it is found by content, so it cannot be stale.
      - uses: actions/cache/restore@v4
        with:
          path: .shard-cache
          key: shards-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: shards-

      - name: Build
        run: |
          dagster asset materialize -m shardwright.pipelines.definitions \
            --select '*' --partition-range 00...15 \
            --config-json '{"resources": {"shardwright_storage": {"config": {"output": "shards", "work": ".shard-cache"}}}}'

      - name: Drop from the cache what this build did not use
        run: shardwright gc shards/docs

      # Also after a failure, so that finished work is kept.
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: .shard-cache
          key: shards-${{ github.run_id }}-${{ github.run_attempt }}

      - name: Compare the digest
        run: |
          built=$(python -c 'import json, sys; print(json.load(sys.stdin)["digest"])' < shards/docs/latest/manifest.json)
          expected=$(cat recipes/docs.digest)
          if [ "$built" != "$expected" ]; then
            echo "The dataset has changed: its digest is $built, not $expected." >&2
            exit 1
          fi
