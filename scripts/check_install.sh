#!/usr/bin/env bash
# Install the package as a user would, in a clean environment outside the checkout, and use it.
# Usage: scripts/check_install.sh wheel|git      (git installs the last commit)
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet --no-compile torch==2.13.0
case "${1:-}" in
  wheel)
    env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
    env/bin/pip install --quiet --no-compile "$(ls dist/*.whl)[lab]"
    ;;
  git) env/bin/pip install --quiet --no-compile "git+file://$checkout" jupyterlab ;;
  *) echo "Say wheel or git." >&2; exit 2 ;;
esac
cp "$checkout/scripts/use_installed.py" .
env/bin/python use_installed.py
