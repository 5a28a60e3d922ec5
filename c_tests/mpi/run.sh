#!/usr/bin/env bash
# Runs programs that use the late forms of the collectives beside MPI, under Open MPI and MPICH.
#
#   run.sh BUILD_DIRECTORY
# shellcheck disable=SC2317 # The tests are called through `check`.
cd "$(dirname "$0")/../.." || exit
source c_tests/checks.sh
source c_tests/launch.sh

lib=$(realpath "$1/lib")

# Open MPI's vectorized sums of short integers saturate, where C's and its own plain ones wrap.
export OMPI_MCA_op=^avx

# build COMPILER SOURCE PROGRAM [FLAG...]
build() {
  "$1" -O1 -Wall -Wextra -Werror -Iinclude "${@:4}" "c_tests/mpi/$2" \
    -L"$lib" -lphoton -lm -Wl,-rpath,"$lib" -o "$scratch/$3"
}

# passes MPI RANKS PROGRAM
passes() {
  local output
  output=$(launch "$1" "$2" "$scratch/$3-$1")
  [[ $output == *"passed on $2 ranks"* ]]
}

# The rival of examples/halo.c must be right too.
halo_is_right() {
  mpicc.openmpi -O2 -Wall -Wextra -Werror examples/halo_mpi.c -o "$scratch/halo"
  [[ $(launch openmpi 3 "$scratch/halo" | grep -c "equals the serial run") == 3 ]]
}

check "openmpi: the halo exchange by MPI_Put" halo_is_right
for mpi in openmpi mpich; do
  check "$mpi: the comparison builds" build mpicc.$mpi against_mpi.c against-$mpi -std=c11
  check "$mpi: the C++ solver builds" build mpicxx.$mpi solver.cpp solver-$mpi -std=c++11 -DOMPI_SKIP_MPICXX
  check "$mpi: the C++ solver runs on 3 ranks" passes $mpi 3 solver
done
for ranks in 1 2 3 5 8; do
  check "openmpi: every collective equals MPI's on $ranks ranks" passes openmpi $ranks against
done
# MPICH never yields while it waits, so more ranks than cores would take minutes.
check "mpich: every collective equals MPI's on 2 ranks" passes mpich 2 against
summarize mpi
