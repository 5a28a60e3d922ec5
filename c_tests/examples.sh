#!/usr/bin/env bash
# Runs the examples that need no MPI.
#
#   examples.sh BUILD_DIRECTORY
# shellcheck disable=SC2317 # The tests are called through `check`.
cd "$(dirname "$0")/.." || exit
source c_tests/checks.sh

build=$1

# says TRANSPORT RANKS EXAMPLE TEXT
says() {
  PHOTON_TRANSPORT=$1 timeout --kill-after 5 60 "$build/bin/photon-run" -n "$2" "$build/programs/$3" |
    grep -F "$4"
}

for transport in shm tcp; do
  for ranks in 1 2 5; do
    check "halo, $ranks ranks over $transport" says $transport $ranks halo "equals the serial run"
    check "active messages, $ranks ranks over $transport" \
      says $transport $ranks active_messages "Every answer was right"
    check "the ring in Rust, $ranks ranks over $transport" \
      says $transport $ranks ring "${ranks}00 hops round a ring of $ranks"
  done
done
check "a file through the block server, over tcp" c_tests/block_copy.sh "$build" tcp
summarize examples
