#!/usr/bin/env bash
# Starts jobs on several hosts, which are namespaces: under both MPIs' launchers, and by hand.
#
#   across-hosts.sh BUILD_DIRECTORY
# shellcheck disable=SC2317 # The tests are called through `check`.
cd "$(dirname "$0")/../.." || exit
source c_tests/launchers/hosts.sh
source c_tests/launchers/common.sh

# More than rank 0 takes as its children.
HOSTS=20

# The hosts are to behave alike whatever adapters this machine has.
export PHOTON_TRANSPORT=shm,tcp

# across LAUNCHER RANKS COMMAND...: half of the ranks run on node1, and half on node2.
across() {
  local -a launcher
  local hosts=node1:$(($2 / 2)),node2:$(($2 / 2))
  case $1 in
    openmpi)
      launcher=(mpirun.openmpi --allow-run-as-root --host "$hosts" --bind-to none --mca plm_rsh_agent "$PWD/rsh"
        --mca rtc ^hwloc --mca mpi_yield_when_idle 1 --mca pml ob1 --mca btl "self,tcp"
        --mca oob_tcp_if_include eth0 --mca btl_tcp_if_include eth0)
      ;;
    # Over UCX's TCP, this MPICH may hang in MPI_Finalize by itself.
    mpich) launcher=(mpirun.mpich -hosts "$hosts" -launcher rsh -launcher-exec "$PWD/rsh" -genv UCX_TLS "self,sm") ;;
  esac
  ./on node1 env --default-signal timeout --kill-after 5 60 "${launcher[@]}" -n "${@:2}" 2>&1
}

# by_hand COMMAND...: two ranks on each host meet at PHOTON_ROOT.
by_hand() {
  local ranks=() rank
  for ((rank = 0; rank < 2 * HOSTS; rank++)); do
    PHOTON_ROOT=node1:6000 PHOTON_SECRET=sesame PHOTON_SIZE=$((2 * HOSTS)) PHOTON_RANK=$rank \
      ./on node$((rank / 2 + 1)) timeout 60 "$@" 2>&1 &
    ranks+=($!)
  done
  for rank in "${ranks[@]}"; do wait "$rank"; done
}

# firewall RULE HOST...: the hosts apply it to incoming calls, until the test ends.
firewall() {
  for host in "${@:2}"; do
    ./on "$host" nft "table inet test { chain in { type filter hook input priority 0; iif eth0 $1; }; }"
  done
  # shellcheck disable=SC2064 # The hosts are known only now.
  trap "for host in ${*:2}; do ./on \$host nft flush ruleset; done" EXIT
}

# Only the launcher's own port and the library's range are open, and that has none to spare.
starts_behind_a_firewall() {
  firewall "ct state new tcp dport != { 7000-7019, 8000-8099 } drop" node1 node2
  MPIR_CVAR_CH3_PORT_RANGE=8000:8099 closes 2 40 across mpich 40 \
    env PHOTON_TCP_PORTS=7000-7019 ./plain pmi ring finalize pmi ring
}

# starts_without_the_tree LAUNCHER: nobody can call rank 0, but it can call the others.
starts_without_the_tree() {
  firewall "tcp dport 7000-7019 drop" node1
  across "$1" 4 env PHOTON_TCP_PORTS=7000-7019 PHOTON_TIMEOUT=4 ./plain pmi finalize | tee store.log
  [[ $(wc -l <store.log) == 1 ]]
  grep "through the launcher alone.*ranks 2, 3 did not join" store.log
}

# Both hosts own the addresses of their bridges, which come before the one that works.
starts_among_bridges() {
  trap 'for host in node1 node2; do ip -netns $host link delete group 7; done' EXIT
  for host in node1 node2; do
    for ((bridge = 0; bridge < 40; bridge++)); do
      echo "link add bridge$bridge group 7 up type bridge"
      echo "address add 10.$bridge.0.$((bridge % 2 ? ${host#node} : 9))/24 dev bridge$bridge"
    done | ip -netns $host -batch -
  done
  closes 1 4 across mpich 4 ./plain pmi ring
}

root_stands_in_for_parents() {
  firewall "ct state new tcp dport != 6000 reject" $(seq -f node%g $HOSTS)
  by_hand env PHOTON_LOG=info ./plain tcp finalize >parents.log
  [[ $(grep -c "rank 0 takes the place of rank" parents.log) == $((HOSTS - 1 - 16)) ]]
}

# with-adapter COMMAND...: on node2, the kernel seems to drive an adapter that no library can open.
cat >with-adapter <<'END'
#!/bin/sh
[ "$(hostname)" = node2 ] || exec "$@"
exec unshare --mount sh -c 'mount -t tmpfs tmpfs /sys/class && mkdir -p /sys/class/infiniband/mlx5_0 && exec "$@"' - "$@"
END
chmod +x with-adapter

unused_adapter_is_reported_once() {
  across mpich 4 ./with-adapter env -u PHOTON_TRANSPORT ./plain pmi finalize | tee adapter.log
  [[ $(wc -l <adapter.log) == 1 ]]
  grep "^photon.0.: warning: . of 4 ranks use tcp between hosts.*rank 2 cannot use verbs" adapter.log
  closes 1 4 across mpich 4 ./with-adapter ./plain pmi ring
}

# Both ranks seem to be in one cgroup that allows the time of a processor and a half.
quota_is_noticed() {
  mount -t tmpfs tmpfs /sys/fs/cgroup
  trap 'umount /sys/fs/cgroup' EXIT
  mkdir /sys/fs/cgroup/cpu
  echo 150000 100000 | tee /sys/fs/cgroup/{,cpu/}cpu.max
  for ranks in 1 2; do PHOTON_LOG=info timeout 60 "$build/bin/photon-run" -n $ranks ./plain tcp; done >quota.log 2>&1
  [[ $(grep -c "waits sleep early" quota.log) == 2 ]]
  grep "2 ranks share a quota of 1.5 processors" quota.log
}

info_describes_the_cluster() {
  trap 'for host in node1 node2; do ip -netns $host link set eth0 mtu 1500; done' EXIT
  for host in node1 node2; do ip -netns $host link set eth0 mtu 1400; done
  across openmpi 4 taskset --cpu-list 0 "$build/bin/photon-info" --check | tee info.log
  grep -x "  rank 0 on node1: shm to 1; tcp to 2-3" info.log
  grep "^  node1, node2: .*Linux $(uname -r)" info.log
  grep "^    tcp  *eth0, .*MTU 1400" info.log
  grep "^  rank 3: processors 0,.* device eth0, address 198.51.100.2$" info.log
  grep -E "^  rank 2 on node2 .eth0. to rank 0 on node1 .eth0. over tcp: [0-9.]+ us, put [1-9][0-9]* MB/s, get [1-9]" info.log
}

starts_with_no_network() { closes 1 40 unshare --net timeout 60 "$build/bin/photon-run" -n 40 ./plain tcp ring; }

check "the programs compile" compiles
check "the hosts can be made" make_hosts $HOSTS
for launcher in openmpi mpich; do
  check "$launcher: no MPI, and init again" closes 2 4 across $launcher 4 ./plain pmi ring finalize tcp ring
  check "$launcher: MPI first" closes 1 4 across $launcher 4 ./with-$launcher mpi-init tcp ring finalize mpi-finalize
  check "$launcher: MPI afterwards" closes 1 4 across $launcher 4 ./with-$launcher pmi ring mpi-init finalize mpi-finalize
  check "$launcher: the store serves if rank 0 cannot be called" starts_without_the_tree $launcher
done
check "a firewall that leaves only PHOTON_TCP_PORTS open" starts_behind_a_firewall
check "hosts with many bridges" starts_among_bridges
check "more hosts than rank 0 has children" closes 1 $((2 * HOSTS)) by_hand ./plain tcp ring
check "a firewall that leaves only PHOTON_ROOT open" root_stands_in_for_parents
check "a host with no network" starts_with_no_network
check "an adapter that goes unused is reported once" unused_adapter_is_reported_once
check "a processor quota is noticed" quota_is_noticed
check "photon-info --check describes the cluster" info_describes_the_cluster
summarize "launchers across hosts"
