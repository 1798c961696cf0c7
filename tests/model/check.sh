#!/bin/sh
# check.sh MODEL sound|race|wrong|deadlock -DNAME=VALUE...
# Searches all states of a model, and succeeds if spin's verdict is the one given.
set -eu
command -v spin >/dev/null || { echo "spin is not installed"; exit 77; }
model=$1 verdict=$2
shift 2

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# A flaw is found sooner than the compiler can optimise the search for it. Looking for a race goes
# on past any deadlock that the same flaw causes.
case $verdict in
sound) level=-O1 search=-w22 found='errors: 0$' ;;
race) level=-O0 search='-w20 -E' found='^pan:1: assertion violated .*region' ;;
wrong) level=-O0 search='-w20 -E' found='^pan:1: assertion violated' ;;
deadlock) level=-O0 search=-w20 found='^pan:1: invalid end state' ;;
esac
spin "$@" -a "$model"
cc $level -w -DSAFETY -DNOFAIR -o pan pan.c
./pan -n $search | tee report

grep -q "$found" report
[ "$verdict" != sound ] || ! grep -Eq 'not completed|too small' report
