#!/usr/bin/env bash
# Plays the worker's python3 and the uv that it installs.
set -eu
case "$*" in
  "-m pip install "*" --target tools uv") mkdir -p tools/bin && cp "$0" tools/bin/uv ;;
  "venv "*"--python 3.12 venv") mkdir venv venv/bin && cp "$0" venv/bin/python ;;
  "pip install "*" ./source[tpu,pinned]")
    [[ ! -e $CLOUD/broken_install ]] || { echo "No solution found" >&2 && exit 1; }
    ls source/pyproject.toml source/dtjax/__init__.py >/dev/null
    cp "$CLOUD/dtjax" venv/bin/dtjax
    ;;
  *) echo "unexpected: $*" >&2 && exit 1 ;;
esac
