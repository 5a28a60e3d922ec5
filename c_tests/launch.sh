# shellcheck shell=bash

# launch LAUNCHER RANKS COMMAND...: runs a job on loopback under a deadline, however few cores there
# are. The launcher is openmpi, mpich, or mpich-port, which has its ranks call it on a port.
# All of its output goes to standard output.
launch() {
  local -a launcher
  case $1 in
    openmpi)
      launcher=(mpirun.openmpi --allow-run-as-root --oversubscribe --mca odls_base_sigkill_timeout 0
        --mca pml ob1 --mca btl "self,vader" --mca oob_tcp_if_include lo)
      ;;
    mpich*) launcher=(mpirun.mpich -hosts 127.0.0.1 -genv UCX_TLS "self,sm") ;;&
    mpich-port) launcher+=(-pmi-port) ;;
  esac
  # A launcher cannot end its ranks with a signal that whoever started the tests ignores or blocks.
  env --default-signal timeout --kill-after 5 "${LAUNCH_DEADLINE:-60}" "${launcher[@]}" -n "${@:2}" 2>&1
}
