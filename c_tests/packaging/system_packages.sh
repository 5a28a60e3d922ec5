# shellcheck shell=bash
# Tests of scripts/install-packages, for run.sh. They use a list of their own and a mock apt-get.
# shellcheck disable=SC2154 # run.sh sets the variables.

mock() {
  printf '#!/bin/sh\n%s\n' "$2" >"mocks/$1"
  chmod +x "mocks/$1"
}

# install_packages GOAL USER_ID SUDO_SCRIPT [FEATURE]: leaves its words and deeds in packages.log.
install_packages() {
  mkdir -p mocks
  cp "$checkout/scripts/install-packages" mocks
  cat >mocks/packages.txt <<'LIST'
# package      command        goals
coreutils      ls             demo test
dpkg           -              demo test
absent-tool    absent-tool    test
absent-dev     -              test lint
absent-linter  absent-linter  lint
absent-verbs   -              verbs
LIST
  mock apt-get 'echo "ran apt-get $*"'
  mock id "echo $2"
  mock sudo "$3"
  PATH=$PWD/mocks:$PATH mocks/install-packages "$1" "${@:4}" >packages.log 2>&1
}

installs_nothing_needlessly() {
  install_packages demo 0 false
  [[ ! -s packages.log ]]
}

announces_then_installs() {
  install_packages test 0 false
  [[ $(head -n 1 packages.log) == *"will install them: absent-tool absent-dev" ]]
  [[ $(tail -n 1 packages.log) == "ran apt-get "*" install "*" absent-tool absent-dev" ]]
}

installs_for_a_feature() {
  install_packages demo 0 false verbs
  [[ $(head -n 1 packages.log) == *"will install them: absent-verbs" ]]
}

installs_through_sudo() {
  install_packages lint 1000 'echo "ran sudo $*"'
  grep "^ran sudo .*apt-get .* install .* absent-dev absent-linter$" packages.log
}

names_the_command() {
  fails install_packages test 1000 false
  grep "sudo apt-get install .* absent-tool absent-dev$" packages.log
  fails grep "^ran " packages.log
}
