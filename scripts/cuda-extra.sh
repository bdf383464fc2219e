#!/usr/bin/env bash
# Prints the extra of pyproject.toml that suits this machine's NVIDIA driver and cards, or nothing
# if it has none. CUDA 13 needs driver 580, and compiles for sm_75 and later.
command -v nvidia-smi >/dev/null || exit 0
nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | awk -F, '
  $1 + 0 >= 580 && $2 + 0 >= 7.5 { is_new = 1 }
  END { print is_new ? "cuda" : "cuda12" }'
