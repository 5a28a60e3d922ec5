#!/usr/bin/env bash
# Installs the Python package in each way that a user may, with no libphoton, and uses it.
# It installs what is committed, and builds the library once more.
#
#   install.sh WHEEL
# shellcheck disable=SC2317 # The tests are called through `check`.
cd "$(dirname "$0")/../.." || exit
source c_tests/checks.sh

checkout=$PWD
wheel=$(realpath "$1")
unset MAKEFLAGS MFLAGS MAKELEVEL CARGO_TARGET_DIR LD_LIBRARY_PATH LD_PRELOAD PYTHONPATH
cd "$scratch" || exit

# new_environment NAME: makes it the one that `python` and `pip` belong to.
new_environment() {
  "${PYTHON:-python3}" -m venv "$1"
  PATH=$PWD/$1/bin:$PATH
}

# works HAS_VERBS
works() {
  python - "$1" <<'PYTHON'
import importlib.resources, sys
import photon_rdma as photon

with photon.init() as job, photon.listen("127.0.0.1", 0) as listener:
    region, [remote] = job.allocate_all(5)
    job.put(remote, b"hello")
    photon.connect("127.0.0.1", listener.port).send(region)
    assert listener.accept().recv() == b"hello"
assert str(photon.HAS_VERBS) == sys.argv[1]
assert "libphoton" not in open("/proc/self/maps").read()
assert all((importlib.resources.files(photon) / name).is_file() for name in ("py.typed", "_native.pyi"))
PYTHON
}

installs_from_the_wheel() {
  [[ $wheel == *-cp311-abi3-manylinux* ]]
  new_environment wheel
  pip install --no-index "$wheel"
  works "$([[ ${VERBS:-yes} == yes ]] && echo True || echo False)"
}

installs_from_git_without_libclang() {
  new_environment git
  LIBCLANG_PATH=/nonexistent fails pip install --config-settings verbs=yes "git+file://$checkout" 2>lacks.log
  grep "apt-get install.* libclang-dev" lacks.log
  LIBCLANG_PATH=/nonexistent pip install "git+file://$checkout"
  works False
}

check "the wheel installs and works" installs_from_the_wheel
check "the git URL installs without libclang, unless verbs is asked for" installs_from_git_without_libclang
summarize "installing the Python package"
