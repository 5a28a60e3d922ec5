# shellcheck shell=bash
# Tests of `make deb`, for run.sh. The later ones use what the first has made.
# shellcheck disable=SC2154 # run.sh sets the variables.

multiarch() { dpkg-architecture --query DEB_HOST_MULTIARCH; }

deb_has_the_expected_files() {
  (umask 077 && make_in archive deb)
  mv archive/build/photon-rdma_*_"$(dpkg --print-architecture)".deb photon.deb
  dpkg-deb --contents photon.deb | fails grep -v ' root/root '
  dpkg-deb --raw-extract photon.deb unpacked
  (cd unpacked && md5sum --quiet --check DEBIAN/md5sums)
  grep -x "activate-noawait ldconfig" unpacked/DEBIAN/triggers
  [[ "photon-run $(dpkg-deb --field photon.deb Version)" == $(unpacked/usr/bin/photon-run --version) ]]

  cmp "$checkout/LICENSE" unpacked/usr/share/doc/photon-rdma/copyright
  [[ -s unpacked/usr/share/doc/photon-rdma/docs/reference.md ]]
  rm -r unpacked/usr/share/doc
  gunzip unpacked/usr/share/man/man1/*.gz
  holds_an_installation unpacked/usr "lib/$(multiarch)"
  [[ $(ls unpacked) == $'DEBIAN\nusr' ]]
  grep -x prefix=/usr "unpacked/usr/lib/$(multiarch)/pkgconfig/photon.pc"
}

deb_depends_on_what_it_needs() {
  local library
  readelf --dynamic unpacked/usr/bin/* unpacked/usr/lib/*/libphoton.so.0.0.0 |
    sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p' | sort -u >needed
  while read -r library; do
    dpkg-query --search "*/$(multiarch)/$library"
  done <needed | grep -v ^diversion | cut -d : -f 1 | sort -u >owners
  dpkg-deb --field photon.deb Depends | tee depends | tr , '\n' | awk '{ print $1 }' | sort -u | diff owners -
  grep -E 'libc6 \(>= [0-9.]+\)' depends
}

# Into a root of its own, whose database lists none of the system's packages.
deb_installs_and_is_removed() {
  local root=$scratch/deb-root
  local dpkg=(dpkg --root="$root" --log=/dev/null --force-not-root --force-bad-path --force-depends)
  mkdir -p "$root/var/lib/dpkg"
  "${dpkg[@]}" --install photon.deb
  cmake_builds_against "$root/usr"
  "${dpkg[@]}" --purge photon-rdma
  [[ ! -e $root/usr ]]
}
