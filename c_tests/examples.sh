#!/usr/bin/env bash
# Compiles every example as C++, and runs those that need no MPI.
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

# compiles_as_cxx COMPILER FILE
compiles_as_cxx() {
  local -a mpi
  read -ra mpi <<<"$(pkg-config --cflags-only-I mpich)"
  "$1" -x c++ -std=c++20 -Wall -Werror -fsyntax-only -Iinclude "${mpi[@]/#-I/-isystem}" "$2"
}

is_no_longer_than() { (($(scripts/count-lines "$1") <= $(scripts/count-lines "$2"))); }

for example in examples/*.c; do
  for compiler in g++ clang++; do
    check "$example compiles under $compiler" compiles_as_cxx $compiler "$example"
  done
done
check "the first program has at most 15 lines" test "$(wc -l <examples/hello.c)" -le 15
for example in gups hash_table; do
  check "$example is no longer than in OpenSHMEM" \
    is_no_longer_than examples/$example.c benches/openshmem/$example.c
done
check "halo is no longer than with MPI_Put" is_no_longer_than examples/halo.c examples/halo_mpi.c

for transport in shm tcp; do
  for ranks in 1 2 5; do
    check "halo, $ranks ranks over $transport" says $transport $ranks halo "equals the serial run"
    check "the first program, $ranks ranks over $transport" \
      says $transport $ranks hello "Rank 0 of $ranks has heard from rank $((ranks - 1))."
    check "GUPS, $ranks ranks over $transport" says $transport $ranks gups "is right"
    check "the hash table, $ranks ranks over $transport" says $transport $ranks hash_table "is right"
    check "active messages, $ranks ranks over $transport" \
      says $transport $ranks active_messages "Every answer was right"
    check "the ring in Rust, $ranks ranks over $transport" \
      says $transport $ranks ring "${ranks}00 hops round a ring of $ranks"
  done
done
check "a file through the block server, over tcp" c_tests/block_copy.sh "$build" tcp
summarize examples
