"""Those of torch's tests that are not run, by the reason. A name may be a pattern."""

import fnmatch

_REASONS = {
    "It fails on a CPU with torch's own class too": [
        "DistributedDataParallel_SyncBatchNorm*",
        "ddp_uneven_inputs_stop_iteration_sync_bn",
        "ddp_device",
        "ddp_hook_parity_post_localSGD",
        "ddp_hook_pickling_powerSGD",
    ],
    "gradbuf refuses optimizers that step inside backward": ["ddp_apply_optim_in_backward*"],
    "gradbuf refuses mixed_precision": ["ddp_native_mixed_precision_*"],
    "gradbuf refuses the private _register_buffer_comm_hook()": [
        "ddp_broadcast_buffer_via_hook",
        "ddp_buffer_hook_allreduce*",
    ],
    "It wraps a wrapper, which gradbuf refuses": ["ddp_static_graph_nested_types"],
    "It expects an error for unused parameters or a changing graph, which gradbuf trains": [
        "ddp_multiple_nested_unused_params_err*",
        "ddp_unused_params_rebuild_buckets_exception",
        "invalid_static_graph",
    ],
    "It reads torch's log, and _get_ddp_logging_data() is empty": [
        "ddp_comm_hook_logging",
        "ddp_logging_data_*",
        "ddp_python_error_logged",
        "different_graph_across_ranks",
        "skip_all_reduce_unused_parameters",
        "static_graph_api_cpu",
        "sync_bn_logged",
    ],
    "It reads private state of torch's reducer or join hook": [
        "ddp_control_flow_*",
        "ddp_uneven_inputs",
        "detect_ddp_is_actually_static",
    ],
    "It counts torch's own events in a profile": ["ddp_profiling_torch_profiler"],
    "It expects torch's wording of an error that gradbuf raises too": [
        "ddp_device_mesh_initialization"
    ],
    "It expects torch's deprecation warning": ["ddp_broadcast_buffers_deprecation_warning"],
}


def reason_to_leave_out(name):
    for reason, patterns in _REASONS.items():
        if any(fnmatch.fnmatchcase(name, f"test_{pattern}") for pattern in patterns):
            return reason
    return None
