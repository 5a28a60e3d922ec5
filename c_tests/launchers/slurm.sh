#!/usr/bin/env bash
# Starts programs under a real Slurm, whose two nodes are namespaces. Its files are all in a temporary
# directory, and its daemons end with this script. It needs root, as slurmd does.
#
#   slurm.sh BUILD_DIRECTORY
# shellcheck disable=SC2317 # The tests are called through `check`.
((EUID == 0)) || { echo "Slurm's daemons need root." >&2; exit 1; }
cd "$(dirname "$0")/../.." || exit
source c_tests/launchers/hosts.sh
source c_tests/launchers/common.sh

unset "${!SLURM_@}"
export SLURM_CONF=$scratch/slurm.conf PHOTON_TRANSPORT=shm,tcp
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_mpi_yield_when_idle=1 UCX_TLS=self,sm
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

start_slurm() {
  make_hosts 2
  mkdir state node1 node2
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/%n
TmpFS=$scratch/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=2
SlurmdParameters=config_overrides
NodeName=node[1-2] CPUs=32
PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE
END
  # No cgroup is used, but slurmd would look for their version, and the nodes have none mounted.
  echo CgroupPlugin=cgroup/v1 >cgroup.conf
  chmod 755 /run
  mungekey --keyfile /run/munge.key
  munged --key-file /run/munge.key --socket /run/munge.socket --pid-file /run/munge.pid \
    --seed-file /run/munge.seed --log-file /run/munge.log
  ./on node1 slurmctld -D >slurmctld.log 2>&1 &
  for host in node1 node2; do ./on $host slurmd -D -N $host >$host.log 2>&1 & done
  for _ in {1..60}; do
    [[ $(slurm sinfo --noheader --states idle --format %D) == 2 ]] && return
    sleep 0.5
  done
  tail slurmctld.log node?.log
  false
}

slurm() { ./on node1 env --default-signal timeout --kill-after 5 60 "$@" 2>&1; }

# step PLUGIN RANKS COMMAND...: a job step on both nodes.
step() { slurm srun --mpi="$1" --nodes 2 --ntasks "${@:2}"; }

batch_script_is_alone() {
  slurm sbatch --wait --nodes 2 --ntasks 4 --output batch.log --wrap './plain tcp ring'
  [[ $(<batch.log) == "ring 0/1" ]]
}

info_checks_a_job() {
  step "$1" 4 "$build/bin/photon-info" --check | tee info.log
  grep -F "rank 0 on node1: shm to 1; tcp to 2-3" info.log
  grep -x "All 6 pairs moved their data intact." info.log
}

check "the programs compile" compiles
check "Slurm starts" start_slurm
((failed == 0)) || { summarize slurm; exit; }

plugins=(pmi2:mpich)
if slurm srun --mpi=list | grep -q pmix; then plugins+=(pmix:openmpi); else skip pmix "this Slurm lacks it"; fi
for each in "${plugins[@]}"; do
  plugin=${each%:*} mpi=${each#*:}
  check "$plugin: one node" closes 1 3 slurm srun --mpi="$plugin" --nodes 1 --ntasks 3 ./plain pmi ring finalize
  check "$plugin: two nodes, and no finalize" closes 1 4 step "$plugin" 4 ./plain tcp ring
  check "$plugin: 48 ranks, dealt out in turn" closes 1 48 step "$plugin" 48 --distribution cyclic ./plain tcp ring
  check "$plugin: init again, a fork, descriptors and signals" closes 3 4 step "$plugin" 4 ./plain \
    pmi ring signals finalize descriptors fork as-before ring finalize tcp ring finalize descriptors
  check "$plugin: MPI first" closes 2 4 step "$plugin" 4 "./with-$mpi" \
    mpi-init tcp ring finalize pmi ring mpi-finalize finalize
  check "$plugin: MPI afterwards" closes 2 4 step "$plugin" 4 "./with-$mpi" \
    pmi ring mpi-init finalize tcp ring mpi-finalize
  check "$plugin: a rank that fails ends the job" refuses "ring 1/4" step "$plugin" 4 --kill-on-bad-exit ./plain pmi ring fail
  check "$plugin: a rank that never comes is a time-out" refuses "within 1 s (PHOTON_TIMEOUT)" \
    step "$plugin" 2 --kill-on-bad-exit env PHOTON_TIMEOUT=1 ./plain pmi finalize hang pmi
  check "$plugin: photon-info --check" info_checks_a_job "$plugin"
done
check "none: a step is refused" refuses SLURM_STEP_NUM_TASKS=4 step none 4 ./plain tcp
check "none: also if MPI has taken itself for a job of one" refuses SLURM_STEP_NUM_TASKS=4 \
  step none 4 ./with-mpich mpi-init tcp
# shellcheck disable=SC2016 # Each rank's shell expands them.
check "none: a wrapper can name the root" closes 1 4 step none 4 env PHOTON_ROOT=node1:7000 PHOTON_SECRET=sesame \
  sh -c 'PHOTON_RANK=$SLURM_PROCID PHOTON_SIZE=$SLURM_NTASKS exec ./plain tcp ring'
check "none: a step of one task is alone" closes 1 1 slurm srun --ntasks 1 ./plain tcp ring
check "a batch script's process is alone" batch_script_is_alone
for mpi in openmpi mpich; do
  check "$mpi's launcher in an allocation" closes 2 4 slurm salloc --quiet --nodes 2 --ntasks-per-node 2 \
    "mpirun.$mpi" --bind-to none -n 4 "./with-$mpi" pmi ring mpi-init finalize tcp ring mpi-finalize
done
summarize slurm
