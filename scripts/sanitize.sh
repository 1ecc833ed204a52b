#!/usr/bin/env bash
# Runs the reducer's tests with the extension built for ASan and UBSan. Needs g++.
set -euo pipefail
python=$1
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

export GRADBUF_CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
# Leaks are the job of tests/buffers/test_memory.py: Python and torch leave too many of their own.
export ASAN_OPTIONS="detect_leaks=0:log_path=$logs/asan"
export UBSAN_OPTIONS="print_stacktrace=1:log_path=$logs/ubsan"
# Python is not instrumented, so the runtime is preloaded. It must see the C++ library at start-up.
runtime="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"

status=0
LD_PRELOAD=$runtime "$python" -m pytest -q -m "not heavy" --programs 100 "${@:2}" || status=$?
if compgen -G "$logs/*" >/dev/null; then
  cat "$logs"/*
  exit 1
fi
exit $status
