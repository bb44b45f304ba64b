"""The names that nvFuser's `_enable_options` and `_disable_options` take.

They steer its own compiler and change no result, so they are checked and then ignored.
"""

from collections.abc import Sequence

from shapefuse import _C

_CAN_ENABLE = """
    cutlass_scheduler fast_math fuse_matmul fuse_multiple_matmuls host_ir_lowering id_model
    id_model_extra_validation insert_resharding_after io_to_lower_precision kernel_db kernel_debug
    kernel_lineinfo kernel_profile memory_promotion reuse_zeroed_memory static_fusion_count
    tma_inner_persistent tma_pointwise tma_reduction tma_transpose wait_debugger warn_register_spill
    ws_normalization
"""
_CAN_DISABLE = """
    compile_to_sass contig_indexing expr_simplify fallback fma greedy_scheduler
    grouped_grid_welford_outer_opt index_hoist infer_contiguity kernel_reuse magic_zero
    matmul_expr_eval multidevice nvtx parallel_compile parallel_serde predicate_elimination
    python_inline_definitions resize_scheduler reuse_mismatched_type_registers var_name_remapping
    welford_vectorization
"""


def check_options(enabled: Sequence[str], disabled: Sequence[str]) -> None:
    for verb, given, known in (
        ("enable", enabled, _CAN_ENABLE),
        ("disable", disabled, _CAN_DISABLE),
    ):
        for name in given:
            if str(name).partition("(")[0] not in known.split():
                choices = ", ".join(known.split())
                raise _C.ArgumentError(
                    f"there is no option {name!r} to {verb}. Choose from {choices}."
                )
