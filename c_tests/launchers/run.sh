#!/usr/bin/env bash
# Starts programs, with MPI in them and without, under the launchers of Open MPI and MPICH.
#
#   run.sh BUILD_DIRECTORY
# shellcheck disable=SC2317 # The tests are called through `check`.
cd "$(dirname "$0")/../.." || exit
source c_tests/checks.sh
source c_tests/launch.sh

checkout=$PWD
build=$(realpath "$1")
cd "$scratch" || exit

compile() {
  "$@" -Wall -Wextra -Werror "$checkout/c_tests/launchers/launched.c" -I"$checkout/include" \
    -L"$build/lib" -lphoton -Wl,-rpath,"$build/lib"
}

compiles() {
  compile cc -o plain
  compile mpicc.openmpi -DWITH_MPI -o with-openmpi
  compile mpicc.mpich -DWITH_MPI -o with-mpich
  ldd plain | fails grep -E 'lib(mpi|pmi)'
}

# rings COUNT LAUNCHER COMMAND...: three ranks close so many rings, and nothing else is printed.
rings() {
  launch "$2" 3 "${@:3}" | sort | uniq -c | tee rings.log
  printf '%7d ring %d/3\n' "$1" 0 "$1" 1 "$1" 2 | diff - rings.log
}

# refuses WORDS COMMAND...: the command fails before any deadline, and says this.
refuses() {
  local status=0
  "${@:2}" >refusal.log 2>&1 || status=$?
  cat refusal.log
  ((status != 0 && status != 124 && status != 137))
  grep -F "$1" refusal.log
}

wrong_place_fails_everywhere() { rings 1 "$1" env PHOTON_LOG=off ./plain pmi finalize wrong-place pmi ring; }

ranks_stay_alone() {
  launch "$1" 2 env PHOTON_RANK=0 PHOTON_SIZE=1 ./plain tcp ring finalize alone ring >alone.log
  [[ $(grep -cx 'ring 0/1' alone.log) == 4 ]]
}

many_starts_succeed() {
  local steps=()
  for _ in {1..10}; do steps+=(pmi finalize); done
  rings 1 openmpi ./plain "${steps[@]}" pmi ring
}

failure_ends_the_job() { refuses "ring 1/3" launch "$1" 3 ./plain pmi ring fail; }

absence_times_out() {
  refuses "within 1 s (PHOTON_TIMEOUT)" \
    launch "$1" 2 env PHOTON_TIMEOUT=1 ./plain pmi finalize hang pmi
}

missing_pmix_is_named() {
  mkdir -p empty
  cc -shared -x c /dev/null -o empty/libpmix.so.2
  refuses "has no function PMIx_Init" launch openmpi 1 env LD_LIBRARY_PATH=empty ./plain tcp
}

photon_run_wins() {
  launch mpich 1 "$build/bin/photon-run" -n 2 ./plain tcp ring | grep -x 'ring 1/2'
}

info_checks_a_job() {
  launch "$1" 3 "$build/bin/photon-info" --check | tee info.log
  grep -x "All 3 pairs moved their data intact." info.log
}

check "the programs compile, one with no MPI" compiles
for launcher in openmpi mpich mpich-port; do
  check "$launcher: PHOTON_EXCH_PMI" rings 1 $launcher ./plain pmi ring finalize
  check "$launcher: an all-zero config, and no finalize" rings 1 $launcher ./plain tcp ring
  check "$launcher: init again, a fork, descriptors and signals" rings 3 $launcher ./plain \
    pmi ring signals finalize descriptors fork as-before ring finalize tcp ring finalize descriptors
  check "$launcher: a rank that fails ends the job" failure_ends_the_job $launcher
done
for launcher in openmpi mpich; do
  check "$launcher: a wrong place fails on every rank" wrong_place_fails_everywhere $launcher
  check "$launcher: a job of one rank ignores the launcher" ranks_stay_alone $launcher
  check "$launcher: a rank that never comes is a time-out" absence_times_out $launcher
  check "$launcher: MPI first" rings 2 $launcher ./with-$launcher \
    mpi-init tcp ring finalize pmi ring mpi-finalize finalize
  check "$launcher: MPI afterwards" rings 2 $launcher ./with-$launcher \
    pmi ring mpi-init finalize tcp ring mpi-finalize
  check "$launcher: photon-info --check" info_checks_a_job $launcher
done
check "openmpi: many exchanges in quick succession" many_starts_succeed
check "openmpi: init after MPI_Finalize, once the launcher is known" rings 1 openmpi \
  ./with-openmpi pmi finalize mpi-init mpi-finalize pmi ring
check "mpich: init after MPI_Finalize is explained" refuses "MPI_Finalize" \
  launch mpich 2 ./with-mpich pmi finalize mpi-init mpi-finalize pmi
check "PHOTON_ROOT comes before the launcher" photon_run_wins
check "an unusable libpmix is named" missing_pmix_is_named
check "no launcher is explained" refuses "finds no launcher" timeout 60 ./plain pmi
check "a stale PMI_FD is not written to" refuses "PMI_FD=1 is not a connection" \
  env PMI_FD=1 PMI_RANK=0 PMI_SIZE=2 timeout 60 ./plain tcp
summarize launchers
