#!/usr/bin/env bash
# Plants bugs, one at a time, in a copy of the compiler, and fails unless the fuzzer finds each.
# Arguments name the bugs to plant; with none, all are. --dry-run only checks that each edit applies.
set -euo pipefail
cd "$(dirname "$0")/../.."
original=$PWD copy=$PWD/build/planted wanted=" $* " status=0
export SHAPEFUSE_CACHE_DIR=$copy/kernel-cache

if [[ $* != --dry-run ]]; then
  mkdir -p "$copy"
  cp -r CMakeLists.txt cli cmake examples include src tests "$copy"
  cd "$copy"
  cmake -G Ninja --log-level=WARNING -B build -DSF_TESTS=ON >/dev/null
fi

# Usage: plant NAME 'FUZZER OPTIONS' FILE SED-SCRIPT [FILE SED-SCRIPT ...]
plant() {
  local name=$1 options=$2 edited=()
  shift 2
  local edits=("$@")
  while (($#)); do
    [[ $(sed "$2" "$original/$1") != "$(<"$original/$1")" ]] ||
      { echo "$name: its edit no longer changes $1"; exit 2; }
    shift 2
  done
  [[ $wanted == "  " || $wanted == *" $name "* ]] || return 0
  set -- "${edits[@]}"
  while (($#)); do
    sed "$2" "$original/$1" >"$1"
    edited+=("$1")
    shift 2
  done
  cmake --build build --target differential >"$name.log"
  # shellcheck disable=SC2086
  build/tests/differential/differential --count 3000 --failures 1 --shrink 0 --jobs 1 $options \
    >"$name.log" 2>&1 || true
  echo "$name: $(grep -m 1 '^# seed' "$name.log" || echo NOT FOUND)"
  grep -q '^# seed' "$name.log" || status=1
  for file in "${edited[@]}"; do cp "$original/$file" "$file"; done
}

plant barrier '--targets cuda-emulated' \
  src/lower/exchange.c 's/if (needs_barrier) sf_ir_sync/if (false \&\& needs_barrier) sf_ir_sync/'
plant ties '--targets cpu' \
  src/kernel/reducers.c 's/SF_OP_LT, b.parts\[1\], a.parts\[1\]/SF_OP_LT, a.parts[1], b.parts[1]/'
plant rescale '--targets terms --elements 5000' \
  src/kernel/reducers.c 's/moved.parts\[part\] = binary(w, SF_OP_MUL, running/moved.parts[part] = part > 1 ? running.parts[part] : binary(w, SF_OP_MUL, running/'
plant pad '--targets cpu' \
  src/fuse/express.c 's/&position, sf_apply_terms(e, SF_OP_AND, mask, inside), 0/\&position, mask, 0/'
plant overwrite '--targets terms --elements 5000' \
  src/fuse/fit.c 's/memcmp(read, written, sizeof \*read) != 0/false/'
plant early_gather '--targets cuda-emulated' \
  src/schedule/auto/loads.c 's/if (sf_is_plain_load(.*)) sf_pipeline/sf_pipeline/' \
  src/schedule/stages.c 's/sf_is_plain_load(sf_term_of(s->kernel, stage->term))/true/'
plant scanned_index '--targets cuda-emulated' \
  src/schedule/auto/loads.c 's/s->kernel->is_scan && !sf_is_plain_load(term)/false/' \
  src/schedule/order.c 's/if (o.reads\[steps\[at\].stage\]\[steps\[later\].stage\])/if (false)/'
exit $status
