#!/usr/bin/env bash
# Builds, tests and benchmarks every GPU path with the Python on the PATH, and downloads nothing.
# usage: scripts/check_gpu.sh [REPORT_FOLDER]
set -uo pipefail
cd "$(dirname "$0")/.."
out=${1:-runs/gpu}
mkdir -p "$out"
python -m pip install --quiet --no-build-isolation --no-deps --ignore-requires-python -e . || exit

python -m ppmn_fast info --device cuda | tee "$out/info.txt"
status=$?
grep -q "CPU threads" "$out/info.txt" || exit 1 # there is no GPU, and the tests would skip

step() { "${@:2}" 2>&1 | tee "$out/$1.txt" | tail -n 40 || status=1; }
step tests python -m pytest -q -k 'cuda or test_backends' --continue-on-collection-errors
step demo python -m ppmn_fast demo --device cuda --out "$out"
step benchmarks python -m pytest -q benchmarks --continue-on-collection-errors --results "$out/speed.json"
exit $status
