"""Starts the Rust tester in SGLang's wheel by itself. Importing `sglang` would need its whole stack."""

import sys
import sysconfig

sys.path.insert(0, f"{sysconfig.get_path('platlib')}/sglang/srt/rust_extensions")

import _bench

_bench.run_argv(sys.argv)
