#!/usr/bin/env bash
# Instructions for each 128 weights of a one-token product, on the portable target and with NEON, counted under QEMU.
# Run .ci/aarch64 first, which builds both. Arguments are the types.
set -euo pipefail
cd "$(dirname "$0")/.."
work=build/aarch64 rows=16 k=2560
stepwise=$(qemu-aarch64 -h | grep -om1 -e -one-insn-per-tb -e -singlestep)

count() {
  qemu-aarch64 "$stepwise" -d exec,nochain $work/one_token "$1" $k 2>&1 | wc -l
}

for type in "$@"; do
  printf %-8s "$type"
  for target in portable neon; do
    aarch64-linux-gnu-g++ -std=c++20 -static -DBL_PORTABLE -DCODEC="bl_codec_$type" -Isrc/bitlane/kernels -o $work/one_token \
      benchmarks/one_token.cpp $work/cmake/CMakeFiles/cpu_$target.dir/src/bitlane/kernels/cpu/mul_mat/{block_codecs,stream}.cpp.o
    more=$(($(count $((2 * rows))) - $(count $rows))) # the difference leaves out the program's start
    awk "BEGIN { printf \"  $target %.1f\", $more * 128 / ($rows * $k) }"
  done
  echo
done
