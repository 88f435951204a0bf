#!/usr/bin/env bash
# Build, tests, compute-sanitizer and benchmarks on this machine's GPU. The log goes beside the results.
set -uo pipefail
export PYTHONUNBUFFERED=1 HRNFAST_RESULTS=${HRNFAST_RESULTS:-bench/results}
pytest="$PYTHON -m pytest -q -m cuda --tb=short --show-capture=no --disable-warnings --no-header"
failed=0

step() {
  local name=$1 start=$SECONDS
  shift
  echo "== $name"
  if "$@"; then echo "== $name passed in $((SECONDS - start)) s"; else echo "== $name FAILED"; failed=1; fi
}

sanitized() {
  # Without torch's cache every tensor is an allocation of its own, so a stray access shows.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 --kernel-name kns=hrnfast \
    $pytest tests/ops/test_cases.py -k every_kernel 2>&1 | tail -n 12 | sed "s/^/$1: /"
}

# None of these is timed, so they share the GPU.
tests() {
  local jobs=() status=0
  for tool in memcheck racecheck synccheck; do
    sanitized $tool &
    jobs+=($!)
  done
  OMP_NUM_THREADS=1 $pytest tests -n 10 --dist worksteal -p no:benchmark || status=1
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  return $status
}

main() {
  $PYTHON -c 'import torch; print(torch.cuda.get_device_name(), "torch", torch.__version__)' || return 1
  step build env CUDAARCHS=native $PYTHON -m pip install -q --no-build-isolation --no-deps --no-index -e .
  step kernels $PYTHON -c 'from hrnfast.ops.backends import HAS_CUDA; assert HAS_CUDA, "nvcc was not found"'
  step trees $PYTHON -m bench.trees  # without them the benchmarks would skip, and so pass
  [ $failed = 0 ] || return 1
  step "tests and compute-sanitizer" tests
  # A failed graph capture leaves a process unable to use the GPU, so these have one of their own.
  local captured=bench/test_tree_ops.py bench="$pytest --compiled --benchmark-quiet --durations 3"
  step "benchmarks of the tree passes" $bench $captured
  step "other benchmarks" $bench $(grep -l mark.cuda bench/test_*.py | grep -vx $captured | sort -r)
  echo "== $([ $failed = 0 ] && echo passed || echo FAILED) in $SECONDS s"
  return $failed
}

mkdir -p "$HRNFAST_RESULTS"
main 2>&1 | tee "$HRNFAST_RESULTS/gpu-check.txt"
