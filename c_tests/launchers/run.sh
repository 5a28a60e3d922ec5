#!/usr/bin/env bash
# Starts programs, with MPI in them and without, under the launchers of Open MPI and MPICH.
#
#   run.sh BUILD_DIRECTORY
# shellcheck disable=SC2317 # The tests are called through `check`.
cd "$(dirname "$0")/../.." || exit
source c_tests/launchers/common.sh

# rings COUNT LAUNCHER COMMAND...: three ranks close so many rings, and nothing else is printed.
rings() { closes "$1" 3 launch "$2" 3 "${@:3}"; }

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

# pmix_store_is STORE VERSION: under a server that claims this version.
pmix_store_is() {
  # shellcheck disable=SC2016 # The rank's shell expands it.
  COMMAND='echo ${PMIX_MCA_gds:-default}' launch openmpi 2 env -u PMIX_MCA_gds PMIX_VERSION="$2" \
    ./with-openmpi pmi command mpi-init finalize mpi-finalize >store.log
  printf '%s\n' "$1" "$1" | diff - store.log
}

photon_run_wins() {
  launch mpich 1 "$build/bin/photon-run" -n 2 ./plain tcp ring | grep -x 'ring 1/2'
}

# step_is_refused VARIABLE=VALUE...: the error names the first, and the ways to say otherwise work.
step_is_refused() {
  refuses "$1" env "$@" timeout 60 ./plain tcp
  refuses "$1" env "$@" timeout 60 ./plain pmi
  env "$@" timeout 60 ./plain alone ring
  runs_alone "$@" PHOTON_RANK=0 PHOTON_SIZE=1
}

runs_alone() { env "$@" timeout 60 ./plain tcp ring | grep -x 'ring 0/1'; }

run_job() { timeout 60 "$build/bin/photon-run" -n "$@" 2>&1; }

# children_are_refused VARIABLE LAUNCHING...: both during the job and after it, and it carries on.
children_are_refused() {
  "${@:2}" ./plain tcp children ring finalize children tcp ring | tee children.log
  [[ $(grep -c "$1.* were inherited from process" children.log) == 16 ]]
  [[ $(grep -c '^ring ./2' children.log) == 4 ]]
}

# child_starts_a_job LAUNCHER: the variables that it sets afresh are no inheritance.
child_starts_a_job() {
  COMMAND="bash -c '. $checkout/c_tests/launch.sh; launch $1 1 ./plain pmi ring'" \
    launch "$1" 1 ./plain pmi command | grep -x 'ring 0/1'
}

child_starts_photon_run() {
  COMMAND="$build/bin/photon-run -n 2 ./plain tcp ring" run_job 1 ./plain tcp command | grep -x 'ring 1/2'
}

script_runs_two_programs() {
  [[ $(run_job 2 sh -c './plain tcp ring finalize && ./plain tcp ring' | grep -c '^ring ./2') == 4 ]]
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
check "openmpi: the shared store of PMIx 5.0.2 is avoided" pmix_store_is hash 5.0.2
check "openmpi: that of 5.0.10 is not" pmix_store_is default 5.0.10
check "mpich: init after MPI_Finalize is explained" refuses "MPI_Finalize" \
  launch mpich 2 ./with-mpich pmi finalize mpi-init mpi-finalize pmi
check "mpich: MPI afterwards, through the relay that Slurm needs" rings 2 mpich \
  env SLURM_STEP_ID=0 PMI_JOBID=1.0 ./with-mpich pmi ring finalize pmi mpi-init ring mpi-finalize
check "a job may have more ranks than a rank has descriptors" closes 1 100 \
  run_job 100 sh -c 'ulimit -n 48 && exec ./plain tcp ring'
check "PHOTON_ROOT comes before the launcher" photon_run_wins
check "an unusable libpmix is named" missing_pmix_is_named
check "no launcher is explained" refuses "finds no launcher" timeout 60 ./plain pmi
check "a stale PMI_FD is not written to" refuses "PMI_FD=1 is not a connection" \
  env PMI_FD=1 PMI_RANK=0 PMI_SIZE=2 timeout 60 ./plain tcp
for step in "PMI_SIZE=2 PMI_RANK=0" "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0" SLURM_PROCID=3 PALS_RANKID=1 \
  "PALS_LOCAL_SIZE=2 PALS_RANKID=0" ALPS_APP_PE=5 OMPI_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_SIZE=2 FLUX_JOB_SIZE=2 \
  JSM_NAMESPACE_SIZE=6 LSF_PM_TASKID=2 PBS_VNODENUM=1 "WORLD_SIZE=8 RANK=0" \
  "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=40000"; do
  read -ra variables <<<"$step"
  check "a step with no way to meet: $step" step_is_refused "${variables[@]}"
done
for lone in "SLURM_NTASKS=8 SLURM_PROCID=0" "SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0" \
  "SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=0 SLURM_PTY_PORT=40000 SLURM_TASK_PID=$$" "PMI_SIZE=1 PMI_RANK=0" \
  "PBS_NP=8 PBS_VNODENUM=0" "LSB_DJOB_NUMPROC=8 LSF_PM_TASKID=1" RANK=3 WORLD_SIZE=64; do
  read -ra variables <<<"$lone"
  check "a lone process: $lone" runs_alone "${variables[@]}"
done
check "a running MPI serves where the launcher offers nothing" rings 1 mpich ./with-mpich mpi-init \
  forget-launcher tcp ring mpi-finalize
check "an MPI that has taken itself for a job of one does not" refuses SLURM_STEP_NUM_TASKS=2 \
  env SLURM_STEP_NUM_TASKS=2 UCX_TLS=self,sm timeout 60 ./with-mpich mpi-init tcp
check "nor one that has set up PMIx for itself" refuses WORLD_SIZE=2 \
  env WORLD_SIZE=2 RANK=0 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self OMPI_MCA_oob_tcp_if_include=lo \
  timeout 60 ./with-openmpi mpi-init tcp
check "the ranks of photon-run do not all pass for one of the launcher's" refuses "PHOTON_SIZE is 2" \
  launch mpich 1 env PHOTON_SIZE=2 ./plain pmi
check "photon-run: a rank's children cannot join" children_are_refused PHOTON_RANK run_job 2
check "openmpi: a rank's children cannot join" children_are_refused PMIX_RANK launch openmpi 2
check "mpich-port: a rank's children cannot join" children_are_refused PMI_PORT launch mpich-port 2
check "mpich: a rank may start a job of its own" child_starts_a_job mpich
check "photon-run: a rank may start a job of its own" child_starts_photon_run
check "a rank's script may run one program after another" script_runs_two_programs
summarize launchers
