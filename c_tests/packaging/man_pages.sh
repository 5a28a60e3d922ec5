# shellcheck shell=bash
# Tests of the installed man pages, for run.sh.
# shellcheck disable=SC2154 # run.sh sets the variables.

# man_page_agrees_with_help PROGRAM
man_page_agrees_with_help() {
  local program=$scratch/archive-prefix/bin/$1 page line
  # The line is so long that no word is hyphenated.
  groff -man -Tascii -P-cbou -ww -rLL=5000n "$scratch/archive-prefix/share/man/man1/$1.1" >page.txt 2>warnings.txt
  fails grep . warnings.txt
  page=$(tr -s ' \n' ' ' <page.txt)
  [[ $page == *"NAME $1 - "*"SYNOPSIS"*"OPTIONS"*"Photon $("$program" --version | cut -d ' ' -f 2)"* ]]
  "$program" --help | sed 's/^Usage://; /^[A-Z][a-z ]*:$/d' | tr -s ' ' | grep . >help.txt
  while read -r line; do
    [[ $page == *"$line"* ]]
  done <help.txt
}
